/* Arithmetic on arrays, at any alignment. Every instruction set gives the same bits. */
#pragma once

#include "config/config.h"
#include "shim/kernel/types.h"

typedef struct {
    void *out, *copy; /* both get the result; `copy` may be NULL; each may be one of the sources */
    const void *const *sources;
    int source_count;
    size_t count;
    HvdRounding rounding; /* 16-bit floats always round to nearest */
} HvdReduction;

typedef struct {
    char *to;
    const char *from;
} HvdMove;

typedef struct {
    const char *name;
    void (*reduce[HVD_TYPE_COUNT][HVD_OP_COUNT])(const HvdReduction *reduction);
    /* memcpy's string instructions are slower on lines that another core holds. */
    void (*copy)(void *to, const void *from, size_t bytes);
    void (*sum_and_move[2])(const HvdReduction *reduction, const HvdMove moves[2]); /* f32, f64 */
    void (*sum_and_refill[2])(const HvdReduction *reduction, HvdMove move);
    void (*narrow[2])(void *halves, const void *floats, size_t count); /* fp16, bf16 */
    void (*widen[2])(void *floats, const void *halves, size_t count);
} HvdKernels;

extern const HvdKernels hvd_kernels_portable, hvd_kernels_avx2, hvd_kernels_avx512;

/* The widest set that the processor has and `limit` allows. */
const HvdKernels *hvd_kernels_select(HvdKernelChoice limit);

/* The calling thread's rounding mode. */
HvdRounding hvd_kernel_rounding(void);

/* Calls a function that is not a kernel in the mode that kernels have by default. */
void hvd_kernel_in_default_mode(void (*function)(void *context), void *context);

/* Combines the sources from left to right. 16-bit floats are combined in fp32 and rounded once. Integers
 * wrap, and min and max keep a NaN. */
void hvd_kernel_reduce(const HvdKernels *kernels, HvdType type, HvdOp op, const HvdReduction *reduction);

/* Whether hvd_kernel_sum_and_move and hvd_kernel_sum_and_refill support this reduction. */
static inline bool hvd_kernel_moves_while_summing(HvdType type, HvdOp op)
{
    return op == HVD_SUM && (type == HVD_F32 || type == HVD_F64);
}

/* Sums two f32 or f64 sources into both outputs, and makes two copies of the same size, all in one loop. That
 * overlaps the waits for a peer's cache with those for main memory. The size is a multiple of 64 bytes. */
void hvd_kernel_sum_and_move(const HvdKernels *kernels, HvdType type, const HvdReduction *reduction,
                             const HvdMove moves[2]);

/* Sums two sources into `out` only, and makes one copy in the same loop. The copy may overwrite a source if
 * its destination starts at or before that source. */
void hvd_kernel_sum_and_refill(const HvdKernels *kernels, HvdType type, const HvdReduction *reduction,
                               HvdMove move);

/* The type in which data is sent under a choice of [engine] compression. Only f32 is compressed. */
static inline HvdType hvd_compressed_type(HvdType type, int64_t compression)
{
    if (type != HVD_F32 || compression == HVD_COMPRESSION_NONE)
        return type;
    return compression == HVD_COMPRESSION_FP16 ? HVD_F16 : HVD_BF16;
}

/* Between fp32 and a 16-bit float type, rounding to nearest even. */
void hvd_kernel_narrow(const HvdKernels *kernels, HvdType half, void *halves, const void *floats,
                       size_t count);
void hvd_kernel_widen(const HvdKernels *kernels, HvdType half, void *floats, const void *halves,
                      size_t count);
