/* Runs the kernel checks for each instruction set that this processor has. */
#include "tests/unit/kernel_checks.h"
#include "tests/unit/unit.h"

#include <string.h>

extern const HvdKernels wide_kernels;

static void check(const HvdKernels *kernels)
{
    const char *(*const checks[])(const HvdKernels *) = {check_reductions, check_conversions,
                                                         check_nan_and_rounding_mode};
    for (size_t i = 0; i < COUNT_OF(checks); i++) {
        const char *problem = checks[i](kernels);
        if (problem)
            fail_msg("%s: %s", kernels->name, problem);
    }
}

static void check_if_present(HvdKernelChoice choice, const char *name)
{
    if (strcmp(hvd_kernels_select(choice)->name, name) != 0)
        skip();
    check(hvd_kernels_select(choice));
}

static void portable(void **state)
{
    (void)state;
    assert_string_equal(hvd_kernels_select(HVD_KERNEL_PORTABLE)->name, "portable");
    check(&hvd_kernels_portable);
}

static void avx2(void **state)
{
    (void)state;
    check_if_present(HVD_KERNEL_AVX2, "avx2");
}

static void avx512_or_its_width(void **state)
{
    (void)state;
    const HvdKernels *best = hvd_kernels_select(HVD_KERNEL_AUTO);
    check(strcmp(best->name, "avx512") == 0 ? best : &wide_kernels);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(portable), cmocka_unit_test(avx2),
                                       cmocka_unit_test(avx512_or_its_width)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
