/* Whether the library is ready for GPUs. A child gets its kernels with the code that a job runs. */
#include "launch/doctor/doctor.h"
#include "shim/kernel/gpu_module.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    const char *library, *neighbour;
} Question;

static const void *fatbin_in(const char *library)
{
    static const struct {
        uint32_t magic;
        uint16_t version, size;
    } header = {0xBA55ED50, 1, 16};
    HvdElf elf; /* stays open until the child ends */
    return hvd_elf_open(&elf, library) ? NULL : memmem(elf.bytes, elf.size, &header, sizeof header);
}

static CuContext first_gpu(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
    CuResult (*start)(unsigned) = driver ? dlsym(driver, "cuInit") : NULL;
    return start && start(0) == CUDA_OK ? hvd_cuda_context(0) : NULL;
}

static void load(const void *argument)
{
    const Question *question = argument;
    CuContext context = first_gpu();
    HVD_IN_CONTEXT(context);
    const char *neighbours[] = {question->neighbour ? question->neighbour : "", question->library, NULL};
    HvdGpuModule kernels = {
        .fatbin = fatbin_in(question->library), .neighbours = neighbours, .ordinal = context ? 0 : -1};
    if (hvd_gpu_module_load(&kernels))
        printf("\nready %s; %s\n", context ? "loaded on GPU 0" : "no GPU to try here", kernels.account);
    else
        printf("\ncause %s\n", kernels.account);
}

bool hvd_check_kernels(const char *library, const char *neighbour)
{
    static HvdAnswer answer;
    bool ended = hvd_ask(&answer, load, &(Question){library, neighbour});
    const char *ready = ended ? hvd_fact(&answer, "ready") : NULL, *cause = hvd_fact(&answer, "cause");
    if (ready)
        hvd_row("GPU support", "ready", "%s", ready);
    else
        hvd_row("GPU support", "not ready", "%s", cause ? cause : answer.failure);
    return ready;
}
