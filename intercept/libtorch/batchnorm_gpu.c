/* Batch norm over all ranks on a GPU, with the kernels of SyncBatchNorm and one collective each way. The host
 * reads nothing from the GPU. Results are a std::tuple, and so in reverse order. */
#include "intercept/libtorch/batchnorm.h"
#include "shim/base/log.h"

#include <stdlib.h>
#include <sys/param.h>

/* The ranks exchange 1 / sqrt(variance + eps), from which a variance of 0 cannot be recovered if eps is 0. */
static const double LEAST_EPS = 1e-30;

/* `base` must begin where its storage does, in this function and the next two. */
static Tensor view(Tensor base, Ints sizes, const int64_t *strides, int64_t first)
{
    OptionalInteger offset = {{hvd_torch.flag_first ? 1 : first, hvd_torch.flag_first ? first : 1}};
    Tensor result;
    hvd_torch.as_strided(&result, &base, sizes, (Ints){strides, sizes.count}, offset);
    return result;
}

static Tensor part(Tensor base, int64_t first, int64_t count, int64_t stride)
{
    return view(base, (Ints){&count, 1}, &stride, first);
}

static void put(Tensor base, int64_t first, Tensor values)
{
    OWNED Tensor place = part(base, first, hvd_tensor_count(values), 1);
    hvd_torch.copy_(&place, &values, false);
}

/* Has a row of means, inverse deviations and a count for each rank that contributes. */
typedef struct {
    Tensor values;
    int64_t rows, width, total;
} Table;

static Table gather_rows(Tensor input, double eps)
{
    int64_t channels = hvd_tensor_size(input, 1), count = hvd_tensor_count(input) / channels;
    Table table = {.width = 2 * channels + 1};
    table.values = hvd_tensor_full(input, hvd_policy.size * table.width, 0, hvd_norm_type(input));
    Tensor own[2];
    hvd_torch.norm_stats(own, &input, eps);
    OWNED Tensor invstd = own[0];
    OWNED Tensor mean = own[1];
    OWNED Tensor number = hvd_tensor_full(input, 1, (double)count, hvd_norm_type(input));
    int64_t row = hvd_policy.rank * table.width;
    put(table.values, row, mean);
    put(table.values, row + channels, invstd);
    put(table.values, row + 2 * channels, number);

    int64_t *counts = hvd_allocate((size_t)hvd_policy.size, sizeof *counts);
    if (!counts)
        hvd_torch_refuse("out of memory");
    HvdArray array = hvd_tensor_array(table.values);
    table.total = hvd_ok(hvd_norm_gather(&array, count, counts));
    for (int64_t rank = 0; rank < hvd_policy.size; rank++) {
        if (counts[rank] && table.rows < rank) {
            OWNED Tensor moved = part(table.values, rank * table.width, table.width, 1);
            put(table.values, table.rows * table.width, moved);
        }
        table.rows += counts[rank] != 0;
    }
    free(counts);
    return table;
}

/* Gives the inverse deviations and the mean of all rows, and updates the running statistics. */
static void merge_rows(Tensor merged[2], const Table *table, Tensor counts, Tensor running_mean,
                       Tensor running_variance, double momentum, double eps)
{
    int64_t channels = table->width / 2, sizes[] = {table->rows, channels}, strides[] = {table->width, 1};
    OWNED Tensor means = view(table->values, (Ints){sizes, 2}, strides, 0);
    OWNED Tensor invstds = view(table->values, (Ints){sizes, 2}, strides, channels);
    /* The kernel counts in the type of the running statistics, in which 16 bits would overflow or round. */
    OWNED Tensor wide_mean = hvd_norm_widened(table->total > 1 ? running_mean : NULL, counts);
    OWNED Tensor wide_variance = hvd_norm_widened(table->total > 1 ? running_variance : NULL, counts);
    /* Of its input it takes only the type, if there are no running statistics, and an index type that fits.
     */
    OWNED Tensor like = part(table->values, 0, table->total, 0);
    hvd_torch.norm_gather_stats(merged, &like, &means, &invstds, MAYBE(wide_mean), MAYBE(wide_variance),
                                momentum, eps, &counts);
    if (wide_mean && wide_mean != running_mean)
        hvd_tensor_overwrite(running_mean, wide_mean);
    if (wide_variance && wide_variance != running_variance)
        hvd_tensor_overwrite(running_variance, wide_variance);
}

void hvd_norm_gpu_forward(Tensor *results, Tensor input, Tensor weight, Tensor bias, Tensor running_mean,
                          Tensor running_variance, double momentum, double eps, bool appends_counts)
{
    NO_GRAD;
    eps = MAX(eps, LEAST_EPS);
    Table table = gather_rows(input, eps);
    OWNED Tensor counts = part(table.values, table.width - 1, table.rows, table.width);
    merge_rows(results, &table, counts, running_mean, running_variance, momentum, eps);
    hvd_tensor_drop(&table.values);
    hvd_torch.norm_elemt(&results[FIRST], &input, MAYBE(weight), MAYBE(bias), &results[SECOND],
                         &results[THIRD], eps);
    if (!appends_counts)
        return;
    OWNED Tensor invstd = results[THIRD];
    int64_t channels = hvd_tensor_count(invstd);
    results[THIRD] = hvd_tensor_full(input, channels + table.rows, 0, hvd_norm_type(input));
    put(results[THIRD], 0, invstd);
    put(results[THIRD], channels, counts);
}

/* The kernel takes the total count as 32-bit numbers, which it adds up. */
static Tensor counts_of(Tensor saved, int64_t channels, int64_t total)
{
    int64_t appended = hvd_tensor_count(saved) - channels, terms = total / INT32_MAX + 1;
    if (!appended)
        return hvd_tensor_full(saved, terms, (double)total / (double)terms, TORCH_INT);
    OWNED Tensor counts = part(saved, channels, appended, 1);
    return hvd_tensor_cast(counts, TORCH_INT);
}

void hvd_norm_gpu_backward(Tensor *results, Tensor gradient, Tensor input, Tensor weight, Tensor mean,
                           Tensor saved, int64_t total, bool for_input)
{
    NO_GRAD;
    int64_t channels = hvd_tensor_count(mean);
    OWNED Tensor invstd = total ? hvd_tensor_share(saved) : part(saved, 0, channels, 1);
    /* One variant of the last kernel rejects a weight of 16 bits, and the other ignores its strides. */
    OWNED Tensor wide = hvd_norm_widened(weight, input);
    OWNED Tensor scale = !wide ? hvd_tensor_full(mean, channels, 1, hvd_norm_type(input))
                         : hvd_tensor_is_dense(wide) ? hvd_tensor_share(wide)
                                                     : hvd_tensor_copy(wide);
    Tensor own[4];
    hvd_torch.norm_backward_reduce(own, &gradient, &input, &mean, &invstd, MAYBE(scale), for_input, true,
                                   true);
    results[THIRD] = own[0];
    results[SECOND] = own[1];
    results[FIRST] = hvd_torch.undefined;
    OWNED Tensor own_centred_sum = own[2];
    OWNED Tensor own_sum = own[3];
    if (!for_input)
        return;
    OWNED Tensor both = hvd_tensor_full(mean, 2 * channels, 0, hvd_norm_type(input));
    put(both, 0, own_sum);
    put(both, channels, own_centred_sum);
    HvdArray array = hvd_tensor_array(both);
    if (!hvd_ok(hvd_norm_sum(&array)))
        hvd_tensor_scale(both, 0);
    OWNED Tensor sum = part(both, 0, channels, 1);
    OWNED Tensor centred_sum = part(both, channels, channels, 1);
    OWNED Tensor counts = counts_of(saved, channels, total);
    hvd_torch.norm_backward_elemt(&results[FIRST], &gradient, &input, &mean, &invstd, MAYBE(scale), &sum,
                                  &centred_sum, &counts);
}
