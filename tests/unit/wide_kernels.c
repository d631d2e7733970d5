/* The kernels at AVX-512's width, in instructions that any processor has. */
#define VECTOR_BYTES 64
#define KERNELS wide_kernels
#define KERNELS_NAME "wide"

#include "shim/kernel/vector.inc"
