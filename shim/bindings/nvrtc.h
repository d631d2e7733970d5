/* NVRTC, which compiles CUDA at run time and comes with PyTorch. It is declared here so that the build needs
 * no toolkit. tests/gpu/declarations.c checks every declaration against the real header. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef unsigned NvrtcResult;
typedef struct _nvrtcProgram *NvrtcProgram; /* NOLINT(bugprone-reserved-identifier): NVRTC's own name */

enum { NVRTC_OK = 0 };

/*  X(field, symbol, (parameters)). NVRTC has them all from 11.2 on. */
#define HVD_NVRTC_FUNCTIONS(X)                                                                \
    X(version, nvrtcVersion, (int *major, int *minor))                                        \
    X(count_archs, nvrtcGetNumSupportedArchs, (int *))                                        \
    X(archs, nvrtcGetSupportedArchs, (int *))                                                 \
    X(create, nvrtcCreateProgram,                                                             \
      (NvrtcProgram *, const char *source, const char *name, int, const char *const *headers, \
       const char *const *header_names))                                                      \
    X(destroy, nvrtcDestroyProgram, (NvrtcProgram *))                                         \
    X(compile, nvrtcCompileProgram, (NvrtcProgram, int, const char *const *options))          \
    X(log_size, nvrtcGetProgramLogSize, (NvrtcProgram, size_t *))                             \
    X(log, nvrtcGetProgramLog, (NvrtcProgram, char *))                                        \
    X(cubin_size, nvrtcGetCUBINSize, (NvrtcProgram, size_t *))                                \
    X(cubin, nvrtcGetCUBIN, (NvrtcProgram, char *))                                           \
    X(ptx_size, nvrtcGetPTXSize, (NvrtcProgram, size_t *))                                    \
    X(ptx, nvrtcGetPTX, (NvrtcProgram, char *))

#define HVD_NVRTC_FIELD(field, symbol, parameters) NvrtcResult(*field) parameters;

typedef struct {
    HVD_NVRTC_FUNCTIONS(HVD_NVRTC_FIELD)
    int major, minor;
    const char *path;
} HvdNvrtc;

/* Calls `use` with each NVRTC that can be found, the program's own first, until it returns true.
 * `neighbours` is NULL, or the paths of libraries that count as if they were loaded, with a NULL at the end.
 */
bool hvd_nvrtc_search(const char *const *neighbours, bool (*use)(const HvdNvrtc *, void *), void *argument);
