/* Batch norm over the samples of all ranks. We stand below autograd, in the CPU's kernels and on the way to a
 * GPU's, because C cannot make a node of its own. The saved inverse deviations carry the count of all ranks'
 * values as one more element, which is how the backward kernel knows its own. */
#include "intercept/libtorch/internal.h"

#define NATIVE(name, tensors, optional, more) "_ZN2at6native" name "E" TENSOR tensors optional more
#define STD "RKSt8optionalIS1_ES7_S7_S7_"
#define C10 "RKN3c108optionalIS1_EES8_S8_S8_"
#define ONWARD(name, tensors, optional, more) \
    "_ZN2at4_ops" name "10redispatchEN3c1014DispatchKeySetE" TENSOR tensors optional more
#define STD_ONWARD "RKSt8optionalIS4_ESA_SA_SA_"
#define C10_ONWARD "RKNS2_8optionalIS4_EESA_SA_SA_"

enum { THIRD, SECOND, FIRST }; /* of a tuple */
enum { FOR_INPUT = 1, FOR_WEIGHT = 1 << 8, FOR_BIAS = 1 << 16 };

#define MAYBE(tensor) (&(OptionalTensor[]){hvd_optional(tensor)}[0])

static bool reached;

/* Half precision is computed as f32. */
static Tensor widened(Tensor tensor, Tensor input)
{
    int type = hvd_tensor_type(input) == TORCH_DOUBLE ? TORCH_DOUBLE : TORCH_FLOAT;
    return !tensor || hvd_tensor_type(tensor) == type ? hvd_tensor_share(tensor)
                                                      : hvd_tensor_cast(tensor, type);
}

static Tensor row_of(int64_t count)
{
    return hvd_tensor_empty((Ints){&count, 1}, TORCH_DOUBLE);
}

static double *values(Tensor doubles)
{
    return hvd_tensor_array(doubles).data;
}

static void move_towards(Tensor running, Tensor statistic, double momentum, double correction)
{
    if (!running)
        return;
    OWNED Tensor moved = hvd_tensor_converted(running, TORCH_DOUBLE);
    hvd_tensor_scale(moved, 1 - momentum);
    hvd_tensor_add(moved, statistic, momentum * correction);
    hvd_tensor_overwrite(running, moved);
}

/* With fixed statistics. */
static Tensor normalise(Tensor x, Tensor weight, Tensor bias, Tensor mean, Tensor variance, double eps)
{
    OWNED Tensor scale = widened(weight, x);
    OWNED Tensor shift = widened(bias, x);
    Tensor results[3];
    hvd_torch.native_norm(results, &x, MAYBE(scale), MAYBE(shift), MAYBE(mean), MAYBE(variance), false, 0,
                          eps);
    hvd_tensor_drop(&results[SECOND]);
    hvd_tensor_drop(&results[THIRD]);
    return results[FIRST];
}

#define FORWARD_PARAMETERS                                                                     \
    const Tensor *input, Maybe weight, Maybe bias, Maybe running_mean, Maybe running_variance, \
        bool training, double momentum, double eps
#define FORWARD_ARGUMENTS input, weight, bias, running_mean, running_variance, training, momentum, eps

static bool is_shared(const Tensor *input, bool training)
{
    return training && hvd_torch_follows() && hvd_policy.sync_norm && hvd_tensor_is_plain(*input);
}

static void synchronise(Tensor *results, const Tensor *input, Maybe weight, Maybe bias, Maybe running_mean,
                        Maybe running_variance, double momentum, double eps)
{
    NO_GRAD;
    OWNED Tensor x = widened(*input, *input);
    Tensor own[2];
    hvd_torch.moments(own, &x, MAYBE(NULL), MAYBE(NULL), 0);
    OWNED Tensor own_variance = own[0];
    OWNED Tensor own_mean = own[1];
    OWNED Tensor wide_variance = hvd_tensor_converted(own_variance, TORCH_DOUBLE);
    OWNED Tensor wide_mean = hvd_tensor_converted(own_mean, TORCH_DOUBLE);
    HvdArray means = hvd_tensor_array(wide_mean), variances = hvd_tensor_array(wide_variance);
    double count = hvd_norm_moments(&means, &variances, hvd_tensor_count(x) / means.count);
    hvd_ok((int64_t)count);
    move_towards(hvd_optional_value(running_mean), wide_mean, momentum, 1);
    move_towards(hvd_optional_value(running_variance), wide_variance, momentum,
                 count / (count > 1 ? count - 1 : 1));

    Tensor saved = row_of(means.count + 1);
    for (int64_t i = 0; i < means.count; i++)
        values(saved)[i] = 1 / __builtin_sqrt(values(wide_variance)[i] + eps);
    values(saved)[means.count] = count;
    OWNED Tensor variance = hvd_tensor_like(own_variance, wide_variance);
    OWNED Tensor mean = hvd_tensor_like(own_mean, wide_mean);
    OWNED Tensor output =
        normalise(x, hvd_optional_value(weight), hvd_optional_value(bias), mean, variance, eps);
    results[FIRST] =
        x == *input ? hvd_tensor_share(output) : hvd_tensor_cast(output, hvd_tensor_type(*input));
    results[SECOND] = hvd_tensor_share(mean);
    results[THIRD] = saved;
}

void hvd_norm_sharded(Tensor results[3], const Tensor tensors[5], double momentum, double eps)
{
    synchronise(results, &tensors[0], MAYBE(tensors[1]), MAYBE(tensors[2]), MAYBE(tensors[3]),
                MAYBE(tensors[4]), momentum, eps);
    /* The backward pass may run whole, and so gets what the real kernel would have saved. */
    OWNED Tensor saved = results[THIRD];
    OWNED Tensor inverses = row_of(hvd_tensor_count(saved) - 1);
    memcpy(values(inverses), values(saved), (size_t)hvd_tensor_count(inverses) * sizeof(double));
    results[THIRD] = hvd_tensor_like(results[SECOND], inverses);
}

/* For plain batches. False if the real kernel will do. */
static bool forward(Tensor *results, FORWARD_PARAMETERS)
{
    if (hvd_trainer.shards || !is_shared(input, training))
        return false;
    UNSEEN;
    bool may_be_sliced = hvd_trainer.divided && hvd_policy.partition == HVD_PARTITION_SLICE;
    if (!hvd_trainer.in_backward && (may_be_sliced || hvd_torch.grad_enabled()))
        hvd_input_report(*input, NULL);
    if (!hvd_trainer.divided || !hvd_tensor_count(*input))
        return false;
    synchronise(results, input, weight, bias, running_mean, running_variance, momentum, eps);
    return true;
}

HVD_HOOK2(Tensor *, hvd_batch_norm, NATIVE("14batch_norm_cpu", "", STD, "bdd"),
          NATIVE("14batch_norm_cpu", "", C10, "bdd"), Tensor *results, FORWARD_PARAMETERS)
{
    reached = true;
    return forward(results, FORWARD_ARGUMENTS) ? results : REAL(hvd_batch_norm)(results, FORWARD_ARGUMENTS);
}

HVD_HOOK2(Tensor *, hvd_batch_norm_onward, ONWARD("17native_batch_norm", "", STD_ONWARD, "bdd"),
          ONWARD("17native_batch_norm", "", C10_ONWARD, "bdd"), Tensor *results, uint64_t keys,
          FORWARD_PARAMETERS)
{
    if (!hvd_torch_follows() || hvd_trainer.shards || !hvd_tensor_is_on_gpu(*input))
        return REAL(hvd_batch_norm_onward)(results, keys, FORWARD_ARGUMENTS);
    if (forward(results, FORWARD_ARGUMENTS))
        return results;
    UNSEEN;
    return REAL(hvd_batch_norm_onward)(results, keys, FORWARD_ARGUMENTS);
}

/* cuDNN's has a backward of its own, so the native one takes its place. The fourth result is a work space. */
HVD_HOOK2(Tensor *, hvd_cudnn_norm, OP("16cudnn_batch_norm", TENSOR "S4_RKSt8optionalIS2_ES8_S8_bdd"),
          OP("16cudnn_batch_norm", TENSOR "S4_RKN3c108optionalIS2_EES9_S9_bdd"), Tensor *results,
          const Tensor *input, const Tensor *scale, Maybe bias, Maybe mean, Maybe variance, bool training,
          double momentum, double eps)
{
    if (!is_shared(input, training) && !(hvd_trainer.shards && hvd_torch_follows()))
        return REAL(hvd_cudnn_norm)(results, input, scale, bias, mean, variance, training, momentum, eps);
    hvd_torch.native_norm(results + 1, input, MAYBE(*scale), bias, mean, variance, training, momentum, eps);
    results[0] = row_of(0);
    return results;
}

/* Adds what the input's gradient gets by way of the statistics, which is batch norm again with other weights.
 */
static void add_indirect(Tensor *results, Tensor x, Tensor scale, Tensor mean, Tensor variance, Tensor saved)
{
    int64_t channels = hvd_tensor_count(mean);
    OWNED Tensor wide_scale = hvd_tensor_converted(scale, TORCH_DOUBLE);
    OWNED Tensor slope = hvd_tensor_converted(results[SECOND], TORCH_DOUBLE);
    OWNED Tensor offset = hvd_tensor_converted(results[THIRD], TORCH_DOUBLE);
    OWNED Tensor both = row_of(2 * channels);
    double *sums = values(both), *slopes = values(slope), *offsets = values(offset);
    const double *inverses = values(saved), *scales = values(wide_scale);
    memcpy(sums, slopes, (size_t)channels * sizeof *sums);
    memcpy(sums + channels, offsets, (size_t)channels * sizeof *sums);
    hvd_ok(hvd_replica_sum(&(HvdArray){sums, 2 * channels, HVD_F64}));
    for (int64_t i = 0; i < channels; i++) {
        double factor = -scales[i] * inverses[i] / inverses[channels];
        slopes[i] = factor * sums[i];
        offsets[i] = factor * sums[channels + i];
    }
    OWNED Tensor weight = hvd_tensor_like(mean, slope);
    OWNED Tensor bias = hvd_tensor_like(mean, offset);
    OWNED Tensor indirect = normalise(x, weight, bias, mean, variance, 0);
    hvd_tensor_add(results[FIRST], indirect, 1);
}

#define BACKWARD_PARAMETERS                                                                                \
    const Tensor *gradient, const Tensor *input, Maybe weight, Maybe running_mean, Maybe running_variance, \
        Maybe saved_mean, Maybe saved_inverses, bool training, double eps, uint32_t wanted
#define BACKWARD_ARGUMENTS \
    gradient, input, weight, running_mean, running_variance, saved_mean, saved_inverses, training, eps, wanted

static void derive(Tensor *results, const Tensor *gradient, const Tensor *input, Tensor given, Tensor mean,
                   Tensor saved, uint32_t wanted)
{
    OWNED Tensor x = widened(*input, *input);
    OWNED Tensor incoming = widened(*gradient, x);
    OWNED Tensor scale = given ? widened(given, x) : hvd_tensor_filled_like(mean, 1);
    OWNED Tensor wide = row_of(hvd_tensor_count(mean));
    for (int64_t i = 0; i < hvd_tensor_count(mean); i++)
        values(wide)[i] = 1 / (values(saved)[i] * values(saved)[i]);
    OWNED Tensor variance = hvd_tensor_like(mean, wide);
    memcpy(values(wide), values(saved), (size_t)hvd_tensor_count(mean) * sizeof(double));
    OWNED Tensor inverses = hvd_tensor_like(mean, wide);
    /* Some kernels read the running statistics here, and others the saved ones. */
    hvd_torch.native_norm_backward(results, &incoming, &x, MAYBE(scale), MAYBE(mean), MAYBE(variance),
                                   MAYBE(mean), MAYBE(inverses), false, 0,
                                   (wanted & FOR_INPUT) | FOR_WEIGHT | FOR_BIAS);
    if (wanted & FOR_INPUT)
        add_indirect(results, x, scale, mean, variance, saved);
}

void hvd_norm_sharded_backward(Tensor results[3], const Tensor tensors[7], int64_t length, bool for_input)
{
    NO_GRAD;
    Tensor input = tensors[1];
    int64_t channels = hvd_tensor_size(input, 1);
    OWNED Tensor mean = widened(tensors[5], input);
    OWNED Tensor inverses = hvd_tensor_converted(tensors[6], TORCH_DOUBLE);
    OWNED Tensor saved = row_of(channels + 1);
    memcpy(values(saved), values(inverses), (size_t)channels * sizeof(double));
    int64_t count = hvd_tensor_count(input) / channels / hvd_tensor_size(input, 0) * length;
    values(saved)[channels] = (double)count;
    derive(results, &tensors[0], &input, tensors[2], mean, saved, for_input ? FOR_INPUT : 0);
}

static bool backward(Tensor *results, const Tensor *gradient, const Tensor *input, Maybe weight,
                     Maybe saved_mean, Maybe saved_inverses, uint32_t wanted)
{
    Tensor saved = hvd_torch_attached() ? hvd_optional_value(saved_inverses) : NULL;
    if (!saved || hvd_tensor_count(saved) != hvd_tensor_size(*input, 1) + 1)
        return false;
    if (hvd_torch.grad_enabled())
        hvd_torch_refuse(
            "the program takes a second derivative through batch norm, which cannot be done over "
            "all ranks; with sync_batchnorm = off in [optimizer] each uses its own statistics");
    UNSEEN;
    derive(results, gradient, input, hvd_optional_value(weight), hvd_optional_value(saved_mean), saved,
           wanted);
    return true;
}

HVD_HOOK2(Tensor *, hvd_batch_norm_backward,
          NATIVE("23batch_norm_backward_cpu", "S3_", STD, "S7_bdSt5arrayIbLm3EE"),
          NATIVE("23batch_norm_backward_cpu", "S3_", C10, "S8_bdSt5arrayIbLm3EE"), Tensor *results,
          BACKWARD_PARAMETERS)
{
    return training && backward(results, gradient, input, weight, saved_mean, saved_inverses, wanted)
               ? results
               : REAL(hvd_batch_norm_backward)(results, BACKWARD_ARGUMENTS);
}

HVD_HOOK2(Tensor *, hvd_batch_norm_backward_onward,
          ONWARD("26native_batch_norm_backward", "S6_", STD_ONWARD, "SA_bdSt5arrayIbLm3EE"),
          ONWARD("26native_batch_norm_backward", "S6_", C10_ONWARD, "SA_bdSt5arrayIbLm3EE"), Tensor *results,
          uint64_t keys, BACKWARD_PARAMETERS)
{
    return training && hvd_torch_attached() && hvd_tensor_is_on_gpu(*input) &&
                   backward(results, gradient, input, weight, saved_mean, saved_inverses, wanted)
               ? results
               : REAL(hvd_batch_norm_backward_onward)(results, keys, BACKWARD_ARGUMENTS);
}

/* It is batch norm on a reshaped batch, and needs no other samples. */
HVD_HOOK2(Tensor *, hvd_instance_norm, NATIVE("13instance_norm", "", STD, "bddb"),
          NATIVE("13instance_norm", "", C10, "bddb"), Tensor *result, const Tensor *input, Maybe weight,
          Maybe bias, Maybe mean, Maybe variance, bool own_statistics, double momentum, double eps,
          bool cudnn)
{
    UNSEEN;
    return REAL(hvd_instance_norm)(result, input, weight, bias, mean, variance, own_statistics, momentum, eps,
                                   cudnn);
}

bool hvd_norm_is_reached(Tensor probe)
{
    OWNED Tensor zeros = hvd_tensor_filled_like(probe, 0);
    OWNED Tensor output = NULL;
    hvd_torch.batch_norm(&output, &zeros, MAYBE(NULL), MAYBE(NULL), MAYBE(NULL), MAYBE(NULL), true, 0, 1,
                         false);
    return reached;
}
