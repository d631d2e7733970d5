/* Runs the project's kernels from their source, one thread after the other. */
#include "shim/kernel/pack.inc"
#include "tests/mocks/gpu/driver.h"

#include <stdlib.h>

#define FATBIN_MAGIC 0xba55ed50U

struct CUmod_st {
    CUcontext context;
};

struct CUfunc_st {
    CUcontext context;
    bool packs;
};

typedef struct {
    HvdLaunch argument;
    bool packs;
    unsigned blocks, threads;
} Launch;

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    if (*(const uint32_t *)image != FATBIN_MAGIC)
        return CUDA_ERROR_INVALID_IMAGE;
    *module = malloc(sizeof **module);
    (*module)->context = mock_context();
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
    bool packs = strcmp(name, "hvd_pack") == 0;
    if (!packs && strcmp(name, "hvd_unpack") != 0)
        return CUDA_ERROR_NOT_FOUND;
    *function = malloc(sizeof **function);
    **function = (struct CUfunc_st){module->context, packs};
    return CUDA_SUCCESS;
}

static bool run_kernel(void *state)
{
    Launch *launch = state;
    HvdLaunch *argument = &launch->argument;
    if ((uintptr_t)argument->buffer % HVD_UNIT_BYTES)
        mock_fail("a kernel's buffer is misaligned");
    argument->buffer = mock_reach(argument->buffer, (size_t)argument->units * HVD_UNIT_BYTES);
    for (HvdPackSegment *segment = argument->segments; segment < argument->segments + argument->count;
         segment++)
        segment->tensor = mock_reach(segment->tensor, segment->bytes);
    for (unsigned block = launch->blocks; block--;)
        for (unsigned thread = launch->threads; thread--;)
            run_thread(argument, launch->packs, block, thread);
    return true;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned rows, unsigned layers,
                        unsigned threads, unsigned height, unsigned depth, unsigned shared_bytes,
                        CUstream stream, void **arguments, void **extra)
{
    if (!blocks || rows * layers * height * depth != 1 || threads > HVD_BLOCK_THREADS || shared_bytes ||
        extra)
        return CUDA_ERROR_INVALID_VALUE;
    LOCKED;
    if (function->context != mock_context())
        mock_fail("a kernel is launched in another context than it was loaded in");
    Launch launch = {*(HvdLaunch *)arguments[0], function->packs, blocks, threads};
    mock_enqueue(mock_stream(stream, function->context), run_kernel, &launch, sizeof launch);
    return CUDA_SUCCESS;
}
