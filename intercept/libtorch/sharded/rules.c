/* Which operators can run on a rank's part. One that is missing here gathers its operands.
 *
 * A rule has a letter for each argument:
 *   r  rows, in the first dimension
 *   c  rows, in the second dimension
 *   b  rows in any dimension, or a tensor that is broadcast over them
 *   B  rows in any dimension, written in place
 *   L  a list of tensors with rows in any dimension
 *   p  a term of a sum over the ranks
 *   P  the same, written in place
 *   w  anything; a tensor is gathered, and compared between the ranks
 *   W  the same, but not compared
 *   d  a dimension other than that of the rows
 *   a  dimensions to reduce
 *   A  the same, without that of the rows
 *   k  whether reduced dimensions are kept
 *   s  sizes that begin with the number of rows
 *   N  the number of rows
 *   n  the shape of some last dimensions
 *   D  a number above 0
 *   f  false
 *   F  a floating type, or none
 *
 * A result is r, b, p or w as above, a for what the reduction leaves, or B for the first argument. */
#include "intercept/libtorch/sharded/sharded.h"

enum { MEAN = 1, SUM = 2 };

static void cast(HvdValue *value, int type)
{
    OWNED Tensor given = hvd_value_tensor(value);
    if (given)
        value->tensor = hvd_tensor_cast(given, type);
}

/* The mean divides by the weight of all ranks' targets. In 16 bits a rank's sums would round or overflow. */
static void run_nll(const HvdOperation *operation, int64_t length)
{
    (void)length;
    HvdValue *reduction = &hvd_values(operation->stack)[3];
    bool is_mean = reduction->integer == MEAN;
    int type = hvd_tensor_type(hvd_values(operation->stack)[0].tensor);
    for (size_t at = 0; at <= 2 && hvd_type_is_16_bit(type); at += 2) /* the scores and the weights */
        cast(&hvd_values(operation->stack)[at], TORCH_FLOAT);
    reduction->integer = SUM;
    hvd_operation_run(operation);
    Tensor loss = hvd_values(operation->stack)[0].tensor, weight = hvd_values(operation->stack)[1].tensor;
    double sums[2] = {hvd_number(loss), hvd_number(weight)};
    hvd_ok(hvd_shards_allreduce(&(HvdArray){sums, 2, HVD_F64}, 0));
    hvd_number_overwrite(loss, is_mean ? sums[0] / sums[1] : sums[0]);
    hvd_number_overwrite(weight, sums[1]);
    for (size_t at = 0; at < 2 && hvd_type_is_16_bit(type); at++)
        cast(&hvd_values(operation->stack)[at], type);
}

/* clang-format off */
static const HvdRule rules[] = {
    /* These read no element. */
    {.names = " view _unsafe_view _reshape_alias t t_ transpose.int transpose_ permute expand squeeze squeeze.dim "
     "squeeze.dims squeeze_ squeeze_.dim unsqueeze unsqueeze_ select.int slice.Tensor split.Tensor "
     "split_with_sizes unsafe_split.Tensor unbind.int detach alias as_strided empty_like zeros_like ones_like "
     "full_like rand_like randn_like new_empty new_empty_strided new_zeros new_ones new_full is_same_size "},

    {" mm ", "cr", "p", true, NULL},
    {" mm ", "rw", "r", true, NULL},
    {" addmm ", "brwww", "r", true, NULL},
    {" bmm ", "rr", "r", true, NULL},
    {" baddbmm ", "brrww", "r", true, NULL},
    {" convolution ", "rwwwwwwww", "r", true, NULL},
    {" convolution_backward ", "rrwwwwwwwww", "rpp", true, NULL},
    {" native_batch_norm ", "rWWWWwww", "rww", false, hvd_norm_sharded},
    {" native_batch_norm_backward ", "rrWWWWWwww", "rpp", false, hvd_norm_sharded_backward},
    {" native_layer_norm ", "rnwww", "rrr", false, NULL},
    {" native_layer_norm_backward ", "rrnrrwww", "rpp", false, NULL},
    {" native_group_norm ", "rwwNwwww", "rrr", false, NULL},
    {" native_group_norm_backward ", "rrrrwNwwww", "rpp", false, NULL},
    {" embedding_dense_backward ", "rrwwf", "p", false, NULL},
    {" nll_loss_forward nll_loss2d_forward ", "rrwDw", "ww", false, run_nll},
    {" nll_loss_backward nll_loss2d_backward ", "wrrwDwW", "r", false, NULL},
    {" max_pool2d_with_indices max_pool3d_with_indices ", "rwwwww", "rr", false, NULL},
    {" max_pool2d_with_indices_backward max_pool3d_with_indices_backward ", "rrwwwwwr", "r", false, NULL},
    {" avg_pool2d avg_pool3d ", "rwwwwww", "r", false, NULL},
    {" avg_pool2d_backward avg_pool3d_backward ", "rrwwwwww", "r", false, NULL},
    {" _adaptive_avg_pool2d _adaptive_avg_pool3d reflection_pad2d replication_pad2d ", "rw", "r", false, NULL},
    {" _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward ", "rr", "r", false, NULL},
    {" reflection_pad2d_backward replication_pad2d_backward ", "rrw", "r", false, NULL},
    {" upsample_nearest2d ", "rwww", "r", false, NULL},
    {" upsample_nearest2d_backward ", "rwsww", "r", false, NULL},
    {" upsample_bilinear2d ", "rwwww", "r", false, NULL},
    {" upsample_bilinear2d_backward ", "rwswww", "r", false, NULL},
    {" select_backward ", "rsDw", "r", false, NULL},
    {" slice_backward ", "rsDwww", "r", false, NULL},

    {" _softmax _log_softmax ", "bdw", "b", false, NULL},
    {" _softmax_backward_data _log_softmax_backward_data ", "bbdw", "b", false, NULL},
    {" cat ", "Ld", "b", false, NULL},
    {" sum ", "bF", "p", false, NULL},
    {" sum.dim_IntList ", "bakF", "a", false, NULL},
    {" mean.dim ", "bAkw", "a", false, NULL},

    {" abs cos erf exp expm1 hardsigmoid hardswish log log1p mish neg reciprocal relu rsqrt sgn sigmoid sign "
     "silu sin sqrt tanh ", "b", "b", false, NULL},
    {" add.Scalar sub.Scalar rsub.Scalar clamp hardtanh softplus threshold ", "bww", "b", false, NULL},
    {" clamp_max clamp_min clone div.Scalar eq.Scalar ge.Scalar gelu gt.Scalar le.Scalar leaky_relu lt.Scalar "
     "mul.Scalar ne.Scalar pow.Tensor_Scalar ", "bw", "b", false, NULL},
    {" div.Tensor hardsigmoid_backward hardswish_backward maximum minimum mish_backward mul.Tensor "
     "sigmoid_backward silu_backward tanh_backward ", "bb", "b", false, NULL},
    {" add.Tensor sub.Tensor gelu_backward masked_fill.Scalar threshold_backward ", "bbw", "b", false, NULL},
    {" hardtanh_backward leaky_relu_backward softplus_backward ", "bbww", "b", false, NULL},
    {" elu ", "bwww", "b", false, NULL},
    {" elu_backward ", "bwwwwb", "b", false, NULL},
    {" where.self ", "bbb", "b", false, NULL},
    {" _to_copy ", "bwwwwww", "b", false, NULL},
    {" hardswish_ relu_ sigmoid_ silu_ tanh_ ", "B", "B", false, NULL},
    {" div_.Scalar leaky_relu_ mul_.Scalar ", "Bw", "B", false, NULL},
    {" add_.Scalar clamp_ hardtanh_ ", "Bww", "B", false, NULL},
    {" div_.Tensor mul_.Tensor ", "Bb", "B", false, NULL},
    {" add_.Tensor sub_.Tensor masked_fill_.Scalar ", "Bbw", "B", false, NULL},

    /* The parts of a gradient are put together before the ranks add them up. */
    {" add.Tensor ", "ppw", "p", false, NULL},
    {" add_.Tensor ", "Ppw", "B", false, NULL},
    {" clone ", "pw", "p", false, NULL},
    {" _to_copy ", "pFwwwww", "p", false, NULL},
};
/* clang-format on */

const HvdRule *hvd_rule_next(const char *name, const HvdRule *after)
{
    static const char space[] = "aten::";
    if (strncmp(name, space, strlen(space)) != 0)
        return NULL;
    name += strlen(space);
    for (const HvdRule *rule = after ? after + 1 : rules; rule < rules + sizeof rules / sizeof *rules; rule++)
        for (const char *at = rule->names; (at = strstr(at + 1, name));)
            if (at[-1] == ' ' && at[strlen(name)] == ' ')
                return rule;
    return NULL;
}
