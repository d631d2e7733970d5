/* Arithmetic on arrays, at any alignment. Every instruction set gives the same bits. */
#pragma once

#include "config/config.h"
#include "shim/kernel/types.h"

typedef struct {
    void *out, *copy; /* both get the result; `copy` may be NULL; each may be one of the sources */
    const void *const *sources;
    int source_count;
    size_t count;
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

/* Combines the sources from left to right. 16-bit floats are combined in fp32 and rounded once. Integers
 * wrap, and min and max keep a NaN. */
void hvd_kernel_reduce(const HvdKernels *kernels, HvdType type, HvdOp op, const HvdReduction *reduction);

/* Whether the next two serve this reduction. */
static inline bool hvd_kernel_moves_while_summing(HvdType type, HvdOp op)
{
    return op == HVD_SUM && (type == HVD_F32 || type == HVD_F64);
}

/* A sum of two f32 or f64 sources into both outputs, and two copies of its size, in one loop: some of the
 * memory is in a peer's cache and some in none, and the waits overlap. The size is a multiple of 64 bytes. */
void hvd_kernel_sum_and_move(const HvdKernels *kernels, HvdType type, const HvdReduction *reduction,
                             const HvdMove moves[2]);

/* The same into `out` alone, with one copy, which may overwrite a source that does not lie before it. */
void hvd_kernel_sum_and_refill(const HvdKernels *kernels, HvdType type, const HvdReduction *reduction,
                               HvdMove move);

/* What f32 travels as under a choice of [engine] compression. Other types stay. */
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
