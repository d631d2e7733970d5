#include "shim/kernel/gpu_module.h"
#include "shim/base/log.h"
#include "shim/bindings/nvrtc.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* An architecture is a compute capability times ten. Every NVRTC from 11 to 13 knows the trial's. */
enum { TRIAL_ARCH = 80, MOST_ARCHS = 128 };

#define EMBED(name, path)                                                                   \
    __asm__(".pushsection .rodata\n" #name ": .incbin \"" path "\"\n.byte 0\n.popsection"); \
    extern const char name[] __attribute__((visibility("hidden"))) /* NOLINT(bugprone-macro-parentheses) */

EMBED(hvd_pack_cu, "shim/kernel/pack.cu");
EMBED(hvd_pack_inc, "shim/kernel/pack.inc");
EMBED(hvd_pack_h, "shim/kernel/pack.h");

/* NVRTC has no C headers. It has bool, size_t and memcpy built in. */
static const char stdint_h[] = "typedef unsigned char uint8_t;\n"
                               "typedef unsigned short uint16_t;\n"
                               "typedef unsigned uint32_t;\n"
                               "typedef unsigned long uint64_t;\n"
                               "typedef unsigned long uintptr_t;\n";
static const char *const header_names[] = {"shim/kernel/pack.inc", "shim/kernel/pack.h", "stdint.h",
                                           "stdbool.h", "string.h"};
static const char *const headers[] = {hvd_pack_inc, hvd_pack_h, stdint_h, "", ""};

typedef struct {
    HvdGpuModule *kernels;
    int arch;
    bool found_nvrtc;
} Attempt;

__attribute__((format(printf, 2, 3))) static void tell(HvdGpuModule *kernels, const char *format, ...)
{
    size_t used = strlen(kernels->account);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(kernels->account + used, sizeof kernels->account - used, format, arguments);
    va_end(arguments);
}

/* Returns the name of the driver's error, or NULL on success. */
static const char *load_image(HvdGpuModule *kernels, const void *image)
{
    const char *name = NULL;
    CuResult result = kernels->ordinal < 0 ? CUDA_OK : hvd_cuda.module_load(&kernels->module, image);
    if (result == CUDA_OK)
        return NULL;
    hvd_cuda.error_name(result, &name);
    return name ? name : "an error";
}

/* The newest architecture up to `arch` that this NVRTC knows, or 0. */
static int closest_arch(const HvdNvrtc *nvrtc, int arch)
{
    int known[MOST_ARCHS], count, closest = 0;
    if (nvrtc->count_archs(&count) != NVRTC_OK || count > MOST_ARCHS || nvrtc->archs(known) != NVRTC_OK)
        return 0;
    for (int i = 0; i < count; i++)
        if (known[i] <= arch && known[i] > closest)
            closest = known[i];
    return closest;
}

/* One of a program's outputs, for the caller to free, or NULL. */
static char *output_of(NvrtcProgram program, NvrtcResult (*get_size)(NvrtcProgram, size_t *),
                       NvrtcResult (*get)(NvrtcProgram, char *))
{
    size_t size;
    char *output = get_size(program, &size) == NVRTC_OK ? hvd_allocate(size + 1, 1) : NULL;
    if (output && get(program, output) == NVRTC_OK)
        return output;
    free(output);
    return NULL;
}

/* Returns a cubin or PTX for the caller to free. After a failure, `log` may hold NVRTC's messages. */
static char *compile(const HvdNvrtc *nvrtc, const char *target, bool to_cubin, char **log)
{
    char arch[64];
    snprintf(arch, sizeof arch, "--gpu-architecture=%s", target);
    /* --fmad is as in the Makefile. From 12.9 on, NVRTC would keep a cache in the home folder. */
    const char *options[] = {arch, "--fmad=false", "--no-cache"};
    bool has_cache = nvrtc->major * 100 + nvrtc->minor >= 1209;
    NvrtcProgram program;
    if (nvrtc->create(&program, hvd_pack_cu, "pack.cu", sizeof headers / sizeof *headers, headers,
                      header_names) != NVRTC_OK)
        return NULL;
    char *image = NULL;
    if (nvrtc->compile(program, has_cache ? 3 : 2, options) != NVRTC_OK)
        *log = output_of(program, nvrtc->log_size, nvrtc->log);
    else if (to_cubin)
        image = output_of(program, nvrtc->cubin_size, nvrtc->cubin);
    else
        image = output_of(program, nvrtc->ptx_size, nvrtc->ptx);
    nvrtc->destroy(&program);
    return image;
}

/* A driver loads the cubins of a later minor release of CUDA, but not its PTX. So PTX is only for a GPU that
 * is newer than this NVRTC, whose driver is then newer too. */
static bool use_nvrtc(const HvdNvrtc *nvrtc, void *argument)
{
    Attempt *attempt = argument;
    HvdGpuModule *kernels = attempt->kernels;
    int arch = closest_arch(nvrtc, attempt->arch);
    char target[32], *log = NULL;
    snprintf(target, sizeof target, "%s_%d", arch == attempt->arch ? "sm" : "compute", arch);
    char *image = arch ? compile(nvrtc, target, arch == attempt->arch, &log) : NULL;
    const char *error = image ? load_image(kernels, image) : NULL;
    bool loaded = image && !error;
    if (loaded)
        kernels->account[0] = '\0';
    tell(kernels, "NVRTC %d.%d ", nvrtc->major, nvrtc->minor);
    if (loaded)
        tell(kernels, "compiles the kernels for %s; %s", target, nvrtc->path);
    else if (error)
        tell(kernels, "is refused by the driver (%s); ", error);
    else if (arch)
        tell(kernels, "fails (%.*s); ", log ? (int)strcspn(log, "\n") : 0, log ? log : "");
    else
        tell(kernels, "no longer knows sm_%d; ", attempt->arch);
    attempt->found_nvrtc = true;
    free(image);
    free(log);
    return loaded;
}

static bool find_arch(int ordinal, int *arch)
{
    int device, major, minor;
    if (!HVD_CUDA(device, &device, ordinal) || !HVD_CUDA(device_attribute, &major, CUDA_ARCH_MAJOR, device) ||
        !HVD_CUDA(device_attribute, &minor, CUDA_ARCH_MINOR, device))
        return false;
    *arch = 10 * major + minor;
    return true;
}

bool hvd_gpu_module_load(HvdGpuModule *kernels)
{
    kernels->account[0] = '\0';
    if (kernels->fatbin) {
        const char *error = load_image(kernels, kernels->fatbin);
        if (!error) {
            tell(kernels, "the library has kernels that nvcc built");
            return true;
        }
        tell(kernels, "the driver refuses the kernels that nvcc built (%s); ", error);
    }
    Attempt attempt = {.kernels = kernels, .arch = TRIAL_ARCH};
    if (kernels->ordinal >= 0 && !find_arch(kernels->ordinal, &attempt.arch)) {
        tell(kernels, "the driver does not tell the GPU's architecture");
        return false;
    }
    if (hvd_nvrtc_search(kernels->neighbours, use_nvrtc, &attempt))
        return true;
    tell(kernels,
         "%sinstall an NVRTC that suits the driver and the GPU: pip install nvidia-cuda-nvrtc-cu12 (for CUDA "
         "13, nvidia-cuda-nvrtc) where hvdshim is installed, or put a libnvrtc on LD_LIBRARY_PATH",
         attempt.found_nvrtc ? "" : "NVRTC, which compiles the kernels, was not found; ");
    return false;
}
