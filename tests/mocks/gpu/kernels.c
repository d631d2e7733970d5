/* Runs the project's kernels from their source, one thread after the other. */
#include "shim/kernel/pack.inc"
#include "tests/mocks/gpu/driver.h"

#include <elf.h>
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

static int gpu_arch(void)
{
    const char *arch = getenv("MOCK_ARCH");
    return arch ? (int)strtol(arch, NULL, 10) : 86;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    (void)device;
    bool is_major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    *value = is_major ? gpu_arch() / 10 : gpu_arch() % 10;
    return is_major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? CUDA_SUCCESS
                                                                                 : CUDA_ERROR_INVALID_VALUE;
}

/* A cubin runs on its own and later GPUs of one generation. Version 8 of its ABI moved the architecture. */
static CUresult check_cubin(const Elf64_Ehdr *header)
{
    int arch = (int)(header->e_flags >> (header->e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xff);
    size_t size = header->e_shoff + (size_t)header->e_shnum * header->e_shentsize;
    if (header->e_machine != EM_CUDA || !memmem(header, size, ".text.hvd_pack", sizeof ".text.hvd_pack") ||
        !memmem(header, size, ".text.hvd_unpack", sizeof ".text.hvd_unpack"))
        return CUDA_ERROR_INVALID_IMAGE;
    return arch / 10 == gpu_arch() / 10 && arch <= gpu_arch() ? CUDA_SUCCESS : CUDA_ERROR_NO_BINARY_FOR_GPU;
}

static CUresult check_ptx(const char *text)
{
    const char *target = strstr(text, ".target sm_");
    if (!target || !strstr(text, ".entry hvd_pack(") || !strstr(text, ".entry hvd_unpack("))
        return CUDA_ERROR_INVALID_IMAGE;
    return strtol(target + strlen(".target sm_"), NULL, 10) <= gpu_arch() ? CUDA_SUCCESS
                                                                          : CUDA_ERROR_INVALID_PTX;
}

/* MOCK_OLD_DRIVER is older than the compiler, so it refuses PTX, and a fatbin that has only PTX for its GPU.
 */
static CUresult check_image(const void *image)
{
    if (!memcmp(image, ELFMAG, SELFMAG))
        return check_cubin(image);
    if (getenv("MOCK_OLD_DRIVER"))
        return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    return *(const uint32_t *)image == FATBIN_MAGIC ? CUDA_SUCCESS : check_ptx(image);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    CUresult result = check_image(image);
    if (result != CUDA_SUCCESS)
        return result;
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
