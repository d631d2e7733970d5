/* Gets the CUDA kernels onto a GPU: the code that nvcc built, or else their source, compiled by NVRTC. */
#pragma once

#include "shim/bindings/cuda.h"

typedef struct {
    const void *fatbin;            /* NULL if the build had no nvcc */
    const char *const *neighbours; /* as for hvd_nvrtc_search */
    int ordinal; /* -1 where there is no GPU: the kernels are then only compiled, as a trial */

    CuModule module;
    char account[1024]; /* where the kernels came from; after a failure, its cause and what to install */
} HvdGpuModule;

/* Fills in the last two fields. It needs the GPU's context to be current, and writes no file. */
bool hvd_gpu_module_load(HvdGpuModule *kernels);
