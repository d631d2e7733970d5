/* The kernel checks for another processor, where CMocka is not installed. */
#include "tests/unit/kernel_checks.h"

#include <stdio.h>

int main(void)
{
    const HvdKernels *kernels = hvd_kernels_select(HVD_KERNEL_AUTO);
    const char *problem = check_reductions(kernels);
    problem = problem ? problem : check_conversions(kernels);
    problem = problem ? problem : check_nan_and_rounding_mode(kernels);
    printf("%s: %s\n", kernels->name, problem ? problem : "ok");
    return problem != NULL;
}
