#include "shim/kernel/kernel.h"

/* A program may flush denormals or change the rounding on one rank, or in one thread. Kernels run in the
 * default mode, so that the result does not depend on who computed it. */
#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>

/* The x87 control word, for long double, above MXCSR. */
enum { DEFAULT_MODE = 0x37f << 16 | 0x1f80, STICKY_FLAGS = 0x3f };

static uint64_t get_mode(void)
{
    uint16_t x87;
    __asm__ volatile("fnstcw %0" : "=m"(x87));
    return (uint64_t)x87 << 16 | (uint16_t)_mm_getcsr();
}

static void set_mode(uint64_t mode)
{
    uint16_t x87 = (uint16_t)(mode >> 16);
    __asm__ volatile("fldcw %0" : : "m"(x87));
    _mm_setcsr((_mm_getcsr() & ~0xffffU) | (uint16_t)mode);
}
#elif defined(__aarch64__)
enum { DEFAULT_MODE = 0, STICKY_FLAGS = 0 };

static uint64_t get_mode(void)
{
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static void set_mode(uint64_t mode)
{
    __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}
#else
#error "hvdshim builds for x86-64 and arm64"
#endif

static bool is_default(uint64_t mode)
{
    return (mode & ~(uint64_t)STICKY_FLAGS) == DEFAULT_MODE;
}

static uint64_t enter_default_mode(void)
{
    uint64_t mode = get_mode();
    if (!is_default(mode))
        set_mode(DEFAULT_MODE);
    return mode;
}

static void restore_mode(uint64_t mode)
{
    if (!is_default(mode))
        set_mode(mode);
}

#if defined(__x86_64__)
/* Remembered, because cpuid traps in a virtual machine. */
static bool has_f16c(void)
{
    static _Atomic unsigned features;
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    if (!features && __get_cpuid(1, &eax, &ebx, &ecx, &edx))
        features = ecx;
    return features & bit_F16C;
}
#endif

const HvdKernels *hvd_kernels_select(HvdKernelChoice limit)
{
#if defined(__x86_64__)
    __builtin_cpu_init();
    if (limit <= HVD_KERNEL_AVX512 && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        return &hvd_kernels_avx512;
    if (limit <= HVD_KERNEL_AVX2 && __builtin_cpu_supports("avx2") && has_f16c())
        return &hvd_kernels_avx2;
#endif
    (void)limit;
    return &hvd_kernels_portable;
}

void hvd_kernel_reduce(const HvdKernels *kernels, HvdType type, HvdOp op, const HvdReduction *reduction)
{
    uint64_t mode = enter_default_mode();
    kernels->reduce[type][op](reduction);
    restore_mode(mode);
}

void hvd_kernel_sum_and_move(const HvdKernels *kernels, HvdType type, const HvdReduction *reduction,
                             const HvdMove moves[2])
{
    uint64_t mode = enter_default_mode();
    kernels->sum_and_move[type == HVD_F64](reduction, moves);
    restore_mode(mode);
}

void hvd_kernel_sum_and_refill(const HvdKernels *kernels, HvdType type, const HvdReduction *reduction,
                               HvdMove move)
{
    uint64_t mode = enter_default_mode();
    kernels->sum_and_refill[type == HVD_F64](reduction, move);
    restore_mode(mode);
}

void hvd_kernel_narrow(const HvdKernels *kernels, HvdType half, void *halves, const void *floats,
                       size_t count)
{
    uint64_t mode = enter_default_mode();
    kernels->narrow[half == HVD_BF16](halves, floats, count);
    restore_mode(mode);
}

void hvd_kernel_widen(const HvdKernels *kernels, HvdType half, void *floats, const void *halves, size_t count)
{
    uint64_t mode = enter_default_mode();
    kernels->widen[half == HVD_BF16](floats, halves, count);
    restore_mode(mode);
}
