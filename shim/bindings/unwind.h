/* The libunwind API. The library is loaded with RTLD_LOCAL, because linking it would replace the C++ unwinder
 * of every process. tests/unit/unwind_declarations.c checks these declarations against its header. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__)
#define HVD_UNWIND_PREFIX "_ULx86_64_"
enum { HVD_UNWIND_IP = 16, HVD_UNWIND_WORDS = 127 };
#else
#define HVD_UNWIND_PREFIX "_ULaarch64_"
enum { HVD_UNWIND_IP = 30, HVD_UNWIND_WORDS = 4096 };
#endif

enum { HVD_UNWIND_FROM_SIGNAL = 1 };

typedef struct {
    _Alignas(16) uintptr_t words[HVD_UNWIND_WORDS];
} HvdUnwindCursor;

typedef void HvdUnwindContext;

#define HVD_UNWIND_FUNCTIONS(X)                                \
    X(init_local2, HvdUnwindCursor *, HvdUnwindContext *, int) \
    X(step, HvdUnwindCursor *)                                 \
    X(get_reg, HvdUnwindCursor *, int, uintptr_t *)
