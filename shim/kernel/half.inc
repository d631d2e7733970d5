/* Conversions between a vector of fp32 and 16-bit floats. Part of vector.inc. */

enum { LANES = VECTOR_BYTES / sizeof(float) };

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t Bits __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t Halves __attribute__((vector_size(VECTOR_BYTES / 2)));

/* Lanes of `yes` where the comparison `when` holds, and of `no` elsewhere. */
#define BLEND(when, yes, no) \
    ((__typeof__(no))(((when) & (__typeof__(when))(yes)) | (~(when) & (__typeof__(when))(no))))

static inline Floats from_bf16(Halves halves)
{
    return (Floats)(__builtin_convertvector(halves, Bits) << 16);
}

static inline Halves to_bf16(Floats floats)
{
    Bits bits = (Bits)floats;
    Bits rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    Ints is_nan = (Ints)(bits & 0x7fffffff) > 0x7f800000;
    return __builtin_convertvector(BLEND(is_nan, bits >> 16 | 0x40, rounded), Halves);
}

#ifdef FROM_F16
static inline Floats from_f16(Halves halves)
{
    return (Floats)FROM_F16(halves);
}

static inline Halves to_f16(Floats floats)
{
    return (Halves)TO_F16(floats);
}
#else
enum { REBIAS = (127 - 15) << 23 };

static inline Floats from_f16(Halves halves)
{
    Bits bits = __builtin_convertvector(halves, Bits);
    Ints size = (Ints)(bits & 0x7fff);
    Bits result = ((Bits)size << 13) + REBIAS;
    result = BLEND(size < 0x400, (Bits)(__builtin_convertvector(size, Floats) * 0x1p-24F), result);
    result = BLEND(size >= 0x7c00, result + REBIAS, result);
    result = BLEND(size > 0x7c00, result | 0x400000, result);
    return (Floats)(result | (bits & 0x8000) << 16);
}

static inline Halves to_f16(Floats floats)
{
    Bits bits = (Bits)floats, size = bits & 0x7fffffff;
    Bits result = (size - REBIAS + 0xfff + (size >> 13 & 1)) >> 13;
    /* Next to 0.5, fp32 has the spacing of fp16's denormals, so the addition does the rounding. */
    result = BLEND((Ints)size < 0x38800000, (Bits)((Floats)size + 0.5F) & 0x7ff, result);
    result = BLEND((Ints)size >= 0x47800000, (Bits){0} + 0x7c00, result);
    result = BLEND((Ints)size > 0x7f800000, (size >> 13 & 0x3ff) | 0x7e00, result);
    return __builtin_convertvector(result | (bits >> 16 & 0x8000), Halves);
}
#endif
