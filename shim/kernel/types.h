/* Element types and operations. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/*  X(enumerator, name, bytes) */
#define HVD_TYPES(X)                                       \
    X(HVD_I8, "i8", 1)                                     \
    X(HVD_U8, "u8", 1)                                     \
    X(HVD_I16, "i16", 2)                                   \
    X(HVD_U16, "u16", 2)                                   \
    X(HVD_I32, "i32", 4)                                   \
    X(HVD_U32, "u32", 4)                                   \
    X(HVD_I64, "i64", 8)                                   \
    X(HVD_U64, "u64", 8)                                   \
    X(HVD_F16, "f16", 2)                                   \
    X(HVD_BF16, "bf16", 2)                                 \
    X(HVD_F32, "f32", 4)                                   \
    X(HVD_F64, "f64", 8)                                   \
    X(HVD_LONG_DOUBLE, "long double", sizeof(long double)) \
    X(HVD_C64, "complex f32", 8)                           \
    X(HVD_C128, "complex f64", 16)                         \
    X(HVD_LONG_COMPLEX, "complex long double", 2 * sizeof(long double))

#define HVD_TYPE_ENUMERATOR(type, name, bytes) type,
#define HVD_TYPE_NAME(type, name, bytes) name,
#define HVD_TYPE_BYTES(type, name, bytes) bytes,

typedef enum { HVD_TYPES(HVD_TYPE_ENUMERATOR) HVD_TYPE_COUNT } HvdType;
typedef enum { HVD_SUM, HVD_PRODUCT, HVD_MIN, HVD_MAX, HVD_AND, HVD_OR, HVD_XOR, HVD_OP_COUNT } HvdOp;

/* In the order of x86's control bits. */
typedef enum { HVD_TO_NEAREST, HVD_DOWNWARD, HVD_UPWARD, HVD_TOWARD_ZERO } HvdRounding;

static inline size_t hvd_type_size(HvdType type)
{
    static const unsigned char sizes[] = {HVD_TYPES(HVD_TYPE_BYTES)};
    return sizes[type];
}

/* Every size is a power of two, and a division would show in the latency of a small call. */
static inline size_t hvd_type_count(HvdType type, size_t bytes)
{
    return bytes >> __builtin_ctzl(hvd_type_size(type));
}

static inline const char *hvd_type_name(HvdType type)
{
    static const char *const names[] = {HVD_TYPES(HVD_TYPE_NAME)};
    return names[type];
}

static inline const char *hvd_op_name(HvdOp op)
{
    static const char *const names[] = {"sum", "product", "min", "max", "and", "or", "xor"};
    return names[op];
}

static inline bool hvd_type_is_half(HvdType type)
{
    return type == HVD_F16 || type == HVD_BF16;
}

/* Complex numbers have no order, and only integers have bits. */
static inline bool hvd_op_defined(HvdType type, HvdOp op)
{
    return op <= HVD_PRODUCT || type <= (op <= HVD_MAX ? HVD_LONG_DOUBLE : HVD_U64);
}
