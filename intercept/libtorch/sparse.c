/* Sums a sparse gradient and keeps it sparse. A COO tensor may repeat an index, so the sum is simply the
 * entries of all ranks in a row. */
#include "intercept/libtorch/internal.h"

#include <stdlib.h>

/* Returns the ranks' tensors joined along `dim`, on the CPU. This rank's, if any, begins at `first`. */
static Tensor join(Tensor own, Ints sizes, int type, int64_t dim, int64_t first)
{
    OWNED Tensor model = hvd_tensor_empty(sizes, type);
    Tensor all = hvd_tensor_filled_like(model, 0);
    if (own) {
        OWNED Tensor place = NULL;
        hvd_torch.narrow(&place, &all, dim, &first, &(int64_t){hvd_tensor_size(own, (size_t)dim)});
        hvd_torch.copy_(&place, &own, false);
    }
    HvdArray array = hvd_tensor_array(all);
    hvd_ok(hvd_distribute_sum(&(HvdArray){array.data, (int64_t)hvd_array_bytes(&array), HVD_U8}));
    return all;
}

Tensor hvd_sparse_sum(Tensor gradient, Tensor parameter)
{
    OWNED Tensor own_indices = NULL; /* a row for each sparse dimension, and a column for each entry */
    OWNED Tensor own_values = NULL;
    if (gradient) {
        hvd_torch.indices(&own_indices, &gradient);
        hvd_torch.values(&own_values, &gradient);
    }
    /* A rank without the gradient learns from the others how many of its dimensions are sparse. */
    int64_t sums[2] = {gradient ? hvd_tensor_size(own_indices, 0) : 0, gradient != NULL}, first = 0;
    hvd_ok(hvd_distribute_sum(&(HvdArray){sums, 2, HVD_I64}));
    int64_t dims = sums[1] ? sums[0] / sums[1] : 0;
    int64_t entries = hvd_ok(hvd_distribute_span(gradient ? hvd_tensor_size(own_values, 0) : 0, &first));

    Ints shape = hvd_torch.sizes(parameter);
    size_t dense_dims = shape.count - (size_t)dims;
    int64_t *sizes = hvd_torch_grow(NULL, dense_dims, sizeof *sizes);
    sizes[0] = entries;
    memcpy(sizes + 1, shape.items + dims, dense_dims * sizeof *sizes);
    OWNED Tensor indices = join(own_indices, (Ints){(int64_t[]){dims, entries}, 2}, TORCH_LONG, 1, first);
    OWNED Tensor values =
        join(own_values, (Ints){sizes, dense_dims + 1}, hvd_tensor_type(parameter), 0, first);
    free(sizes);

    Tensor sum;
    hvd_torch.sparse(&sum, &indices, &values, shape, 0, 0, 0, 0, 0);
    if (hvd_tensor_is_on_gpu(parameter)) {
        /* A GPU adds repeated rows to the weights in any order, so the ranks would round differently. */
        OWNED Tensor repeating = sum;
        OWNED Tensor coalesced = NULL;
        hvd_torch.coalesce(&coalesced, &repeating);
        hvd_torch.to(&sum, &coalesced, hvd_torch.device(parameter), (int8_t)hvd_tensor_type(values), false,
                     true, 0);
    }
    return sum;
}
