/* What batchnorm.c and batchnorm_gpu.c share. */
#pragma once

#include "intercept/libtorch/internal.h"

enum { THIRD, SECOND, FIRST }; /* of a tuple */

#define MAYBE(tensor) (&(OptionalTensor[]){hvd_optional(tensor)}[0])

/* The type of an input's statistics. Half precision is computed as f32. */
static inline int hvd_norm_type(Tensor input)
{
    return hvd_tensor_type(input) == TORCH_DOUBLE ? TORCH_DOUBLE : TORCH_FLOAT;
}

static inline Tensor hvd_norm_widened(Tensor tensor, Tensor input)
{
    int type = hvd_norm_type(input);
    return !tensor || hvd_tensor_type(tensor) == type ? hvd_tensor_share(tensor)
                                                      : hvd_tensor_cast(tensor, type);
}

/* These give the results of native_batch_norm and of its backward. With `appends_counts`, the ranks' counts
 * follow the saved inverse deviations, and the backward pass takes 0 for the total count. */
void hvd_norm_gpu_forward(Tensor *results, Tensor input, Tensor weight, Tensor bias, Tensor running_mean,
                          Tensor running_variance, double momentum, double eps, bool appends_counts);
void hvd_norm_gpu_backward(Tensor *results, Tensor gradient, Tensor input, Tensor weight, Tensor mean,
                           Tensor saved, int64_t total, bool for_input);
