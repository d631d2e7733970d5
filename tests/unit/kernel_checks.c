#include "tests/unit/kernel_checks.h"
#include "tests/support/random.h"
#include "tests/unit/halves.h"

#include <complex.h>
#include <fenv.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

enum { SOURCES = 5, MOST = 150, ROOM = MOST * 32 + 64 };

static char problem[128];

#define ORDERED(a, b) \
    (op == HVD_SUM ? (a) + (b) : op == HVD_PRODUCT ? (a) * (b) : (op == HVD_MIN) == ((b) < (a)) ? (b) : (a))
#define WRAPPING(a, b)                                   \
    (op == HVD_SUM       ? (uint64_t)(a) + (uint64_t)(b) \
     : op == HVD_PRODUCT ? (uint64_t)(a) * (uint64_t)(b) \
     : op == HVD_AND     ? (uint64_t)(a) & (uint64_t)(b) \
     : op == HVD_OR      ? (uint64_t)(a) | (uint64_t)(b) \
     : op == HVD_XOR     ? (uint64_t)(a) ^ (uint64_t)(b) \
                         : (uint64_t)ORDER_ONLY(a, b))
#define ORDER_ONLY(a, b) ((op == HVD_MIN) == ((b) < (a)) ? (b) : (a))
#define UNORDERED(a, b) (op == HVD_SUM ? (a) + (b) : (a) * (b))
#define SAME(x) (x)
#define WIDEN(x) half_value(type, x)
#define NARROW(x) nearest_half(type, x)

/* Fills the sources at odd addresses, reduces over one of them, and compares both outputs and what lies
 * beyond. */
#define CHECK(name, Stored, Wide, draw, widen, narrow, combine)                                         \
    static bool name(const HvdKernels *kernels, HvdType type, HvdOp op, int source_count, size_t count) \
    {                                                                                                   \
        static char memory[SOURCES + 1][ROOM];                                                          \
        uint64_t seed = count;                                                                          \
        const void *sources[SOURCES];                                                                   \
        Stored expected[MOST], got[2];                                                                  \
        memset(memory, 0x5a, sizeof memory);                                                            \
        for (size_t i = 0; i < count; i++) {                                                            \
            Wide total = 0;                                                                             \
            for (int s = 0; s < source_count; s++) {                                                    \
                Stored value = narrow((Wide)(draw));                                                    \
                memcpy(memory[s] + 1 + i * sizeof value, &value, sizeof value);                         \
                sources[s] = memory[s] + 1;                                                             \
                Wide next = widen(value);                                                               \
                total = s ? (Wide)combine(total, next) : next;                                          \
            }                                                                                           \
            expected[i] = narrow(total);                                                                \
        }                                                                                               \
        char *out = memory[1] + 1, *copy = memory[SOURCES] + 3;                                         \
        hvd_kernel_reduce(kernels, type, op,                                                            \
                          &(HvdReduction){out, copy, sources, source_count, count, HVD_TO_NEAREST});    \
        for (size_t i = 0; i < count; i++) {                                                            \
            memcpy(&got[0], out + i * sizeof *got, sizeof *got);                                        \
            memcpy(&got[1], copy + i * sizeof *got, sizeof *got);                                       \
            if (got[0] != expected[i] || got[1] != expected[i])                                         \
                return false;                                                                           \
        }                                                                                               \
        return out[count * sizeof *got] == 0x5a && copy[count * sizeof *got] == 0x5a;                   \
    }

#define INTEGER(name, Type) CHECK(name, Type, Type, random_next(&seed), SAME, SAME, WRAPPING)
#define REAL(name, Type) CHECK(name, Type, Type, random_fraction(&seed), SAME, SAME, ORDERED)
/* Whole numbers, whose products are exact whether or not the compiler's runtime fuses them. */
#define COMPLEX(name, Type) \
    CHECK(name, Type, Type, random_below(&seed, 9) + I * (random_below(&seed, 9) - 4), SAME, SAME, UNORDERED)

INTEGER(i8, int8_t)
INTEGER(u8, uint8_t)
INTEGER(i16, int16_t)
INTEGER(u16, uint16_t)
INTEGER(i32, int32_t)
INTEGER(u32, uint32_t)
INTEGER(i64, int64_t)
INTEGER(u64, uint64_t)
CHECK(half, uint16_t, float, random_fraction(&seed), WIDEN, NARROW, ORDERED)
REAL(f32, float)
REAL(f64, double)
REAL(long_real, long double)
COMPLEX(c64, float complex)
COMPLEX(c128, double complex)
COMPLEX(long_complex, long double complex)

const char *check_reductions(const HvdKernels *kernels)
{
    static bool (*const checks[HVD_TYPE_COUNT])(const HvdKernels *, HvdType, HvdOp, int, size_t) = {
        i8, u8, i16, u16, i32, u32, i64, u64, half, half, f32, f64, long_real, c64, c128, long_complex};
    for (HvdType type = 0; type < HVD_TYPE_COUNT; type++) {
        for (HvdOp op = 0; op < HVD_OP_COUNT && hvd_op_defined(type, op); op++) {
            for (size_t count = 1; count <= MOST; count += count < 18 ? 1 : 23) {
                snprintf(problem, sizeof problem, "%zu x %s, %s", count, hvd_type_name(type),
                         hvd_op_name(op));
                if (!checks[type](kernels, type, op, 2, count) ||
                    !checks[type](kernels, type, op, SOURCES, count))
                    return problem;
            }
        }
    }
    return NULL;
}

/* Every 16-bit value, and the floats at and around the midpoint between it and the next. */
const char *check_conversions(const HvdKernels *kernels)
{
    for (HvdType type = HVD_F16; type <= HVD_BF16; type++) {
        for (unsigned bits = 0; bits <= UINT16_MAX; bits++) {
            uint16_t stored = (uint16_t)bits, narrowed[5];
            float value = half_value(type, bits), widened = 0;
            float middle =
                (float)(value + ((double)value - half_value(type, bits ^ 1)) / (bits % 2 ? 2 : -2));
            hvd_kernel_widen(kernels, type, &widened, &stored, 1);
            float floats[] = {widened, middle, nextafterf(middle, 0), nextafterf(middle, 2 * middle),
                              middle * 3};
            hvd_kernel_narrow(kernels, type, narrowed, floats, 5);
            bool right = isnan(value) ? isnan(widened) : widened == value && narrowed[0] == bits;
            for (int i = 0; i < 5; i++)
                right &= isnan(floats[i]) ? isnan(half_value(type, narrowed[i])) != 0
                                          : narrowed[i] == nearest_half(type, floats[i]);
            if (!right) {
                snprintf(problem, sizeof problem, "%s 0x%04x", hvd_type_name(type), bits);
                return problem;
            }
        }
    }
    return NULL;
}

const char *check_nan_and_rounding_mode(const HvdKernels *kernels)
{
    float a[33] = {NAN, 1, 1}, b[33] = {1, NAN, 0x1p-30F}, out[33];
    a[32] = NAN;
    HvdReduction reduction = {out, NULL, (const void *[]){a, b}, 2, 33, HVD_TO_NEAREST};
    for (HvdOp op = HVD_MIN; op <= HVD_MAX; op++) {
        hvd_kernel_reduce(kernels, HVD_F32, op, &reduction);
        if (!isnan(out[0]) || !isnan(out[1]) || !isnan(out[32]))
            return "a NaN was lost";
    }
    fesetround(FE_UPWARD);
    hvd_kernel_reduce(kernels, HVD_F32, HVD_SUM, &reduction);
    long double one = 1, speck = 0x1p-200L;
    hvd_kernel_reduce(kernels, HVD_LONG_DOUBLE, HVD_SUM,
                      &(HvdReduction){&one, NULL, (const void *[]){&one, &speck}, 2, 1, HVD_TO_NEAREST});
    volatile float tiny = b[2], own_sum = 1 + tiny;
    HvdRounding seen = hvd_kernel_rounding();
    fesetround(FE_TONEAREST);
    if (out[2] != 1 || one != 1)
        return "the calling thread's rounding mode changed a sum";
    reduction.rounding = seen;
    hvd_kernel_reduce(kernels, HVD_F32, HVD_SUM, &reduction);
    hvd_kernel_reduce(kernels, HVD_LONG_DOUBLE, HVD_SUM,
                      &(HvdReduction){&one, NULL, (const void *[]){&one, &speck}, 2, 1, HVD_UPWARD});
    if (out[2] != 1 + 0x1p-23F || one == 1)
        return "a sum was not rounded upward";
    return own_sum > 1 ? NULL : "the program's rounding mode was not restored";
}
