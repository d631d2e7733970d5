/* Checks of a kernel set against plain scalar arithmetic. They need no test library, so that they also run on
 * an emulated arm64. Each returns NULL, or what was wrong. */
#pragma once

#include "shim/kernel/kernel.h"

const char *check_reductions(const HvdKernels *kernels);
const char *check_conversions(const HvdKernels *kernels);
const char *check_nan_and_rounding_mode(const HvdKernels *kernels);
