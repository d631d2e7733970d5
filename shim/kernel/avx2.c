/* The CPU kernels, compiled for AVX2. */
#include <immintrin.h>

#define VECTOR_BYTES 32
#define KERNELS hvd_kernels_avx2
#define KERNELS_NAME "avx2"
#define FROM_F16(halves) _mm256_cvtph_ps((__m128i)(halves))
#define TO_F16(floats) _mm256_cvtps_ph((__m256)(floats), _MM_FROUND_TO_NEAREST_INT)

#include "shim/kernel/vector.inc"
