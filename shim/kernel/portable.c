/* The CPU kernels for the baseline instruction set: SSE2 on x86-64, and NEON on arm64. */
#define VECTOR_BYTES 16
#define KERNELS hvd_kernels_portable
#define KERNELS_NAME "portable"

#include "shim/kernel/vector.inc"
