/* The CPU kernels, compiled for AVX-512. */
#include <immintrin.h>

#define VECTOR_BYTES 64
#define KERNELS hvd_kernels_avx512
#define KERNELS_NAME "avx512"
#define FROM_F16(halves) _mm512_cvtph_ps((__m256i)(halves))
#define TO_F16(floats) _mm512_cvtps_ph((__m512)(floats), _MM_FROUND_TO_NEAREST_INT)

#include "shim/kernel/vector.inc"
