/* SSE2 on x86-64 and NEON on arm64, which every such processor has. */
#define VECTOR_BYTES 16
#define KERNELS hvd_kernels_portable
#define KERNELS_NAME "portable"

#include "shim/kernel/vector.inc"
