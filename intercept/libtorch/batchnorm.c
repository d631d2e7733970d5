/* Batch norm over the samples of all ranks. C cannot add a node to autograd, so the hooks sit below it: in
 * the CPU's kernels, and on the way to a GPU's. With plain batches, the count of all ranks' values, or
 * on a GPU each rank's, is appended to the saved inverse deviations. The backward hook recognises a
 * synchronised forward pass by that. */
#include "intercept/libtorch/batchnorm.h"
#include "intercept/libtorch/sharded/sharded.h"

#define NATIVE(name, tensors, optional, more) "_ZN2at6native" name "E" TENSOR tensors optional more
#define STD "RKSt8optionalIS1_ES7_S7_S7_"
#define C10 "RKN3c108optionalIS1_EES8_S8_S8_"
#define ONWARD(name, tensors, optional, more) \
    "_ZN2at4_ops" name "10redispatchEN3c1014DispatchKeySetE" TENSOR tensors optional more
#define STD_ONWARD "RKSt8optionalIS4_ESA_SA_SA_"
#define C10_ONWARD "RKNS2_8optionalIS4_EESA_SA_SA_"

enum { FOR_INPUT = 1, FOR_WEIGHT = 1 << 8, FOR_BIAS = 1 << 16 };

static bool reached;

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

/* Batch norm with the given statistics, as in evaluation. */
static Tensor normalise(Tensor x, Tensor weight, Tensor bias, Tensor mean, Tensor variance, double eps)
{
    OWNED Tensor scale = hvd_norm_widened(weight, x);
    OWNED Tensor shift = hvd_norm_widened(bias, x);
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

static void synchronise(Tensor *results, Tensor input, Tensor weight, Tensor bias, Tensor running_mean,
                        Tensor running_variance, double momentum, double eps)
{
    NO_GRAD;
    OWNED Tensor x = hvd_norm_widened(input, input);
    Tensor own[2];
    hvd_torch.moments(own, &x, MAYBE(NULL), MAYBE(NULL), 0);
    OWNED Tensor own_variance = own[0];
    OWNED Tensor own_mean = own[1];
    OWNED Tensor wide_variance = hvd_tensor_converted(own_variance, TORCH_DOUBLE);
    OWNED Tensor wide_mean = hvd_tensor_converted(own_mean, TORCH_DOUBLE);
    HvdArray means = hvd_tensor_array(wide_mean), variances = hvd_tensor_array(wide_variance);
    double count = hvd_norm_moments(&means, &variances, hvd_tensor_count(x) / means.count);
    hvd_ok((int64_t)count);
    move_towards(running_mean, wide_mean, momentum, 1);
    move_towards(running_variance, wide_variance, momentum, count / (count > 1 ? count - 1 : 1));

    Tensor saved = row_of(means.count + 1);
    for (int64_t i = 0; i < means.count; i++)
        values(saved)[i] = 1 / __builtin_sqrt(values(wide_variance)[i] + eps);
    values(saved)[means.count] = count;
    OWNED Tensor variance = hvd_tensor_like(own_variance, wide_variance);
    OWNED Tensor mean = hvd_tensor_like(own_mean, wide_mean);
    OWNED Tensor output = normalise(x, weight, bias, mean, variance, eps);
    results[FIRST] = x == input ? hvd_tensor_share(output) : hvd_tensor_cast(output, hvd_tensor_type(input));
    results[SECOND] = hvd_tensor_share(mean);
    results[THIRD] = saved;
}

void hvd_norm_sharded(const HvdOperation *operation, int64_t length)
{
    (void)length;
    const HvdValue *given = hvd_values(operation->stack);
    if (!given[5].flag || !hvd_policy.sync_norm) {
        hvd_operation_run(operation);
        return;
    }
    Tensor results[3];
    Tensor input = hvd_value_tensor(&given[0]), weight = hvd_value_tensor(&given[1]),
           bias = hvd_value_tensor(&given[2]), mean = hvd_value_tensor(&given[3]),
           variance = hvd_value_tensor(&given[4]);
    if (hvd_tensor_is_on_gpu(input)) {
        hvd_norm_gpu_forward(results, input, weight, bias, mean, variance, given[6].real, given[7].real,
                             false);
        hvd_operation_answer(operation, results, 3);
        return;
    }
    synchronise(results, input, weight, bias, mean, variance, given[6].real, given[7].real);
    /* The backward pass may run whole, and so gets what the real kernel would have saved. */
    OWNED Tensor saved = results[THIRD];
    OWNED Tensor inverses = row_of(hvd_tensor_count(saved) - 1);
    memcpy(values(inverses), values(saved), (size_t)hvd_tensor_count(inverses) * sizeof(double));
    results[THIRD] = hvd_tensor_like(results[SECOND], inverses);
    hvd_operation_answer(operation, results, 3);
}

/* The forward pass with plain batches. Returns false if the real kernel is to run instead. */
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
    Tensor scale = hvd_optional_value(weight), shift = hvd_optional_value(bias),
           mean = hvd_optional_value(running_mean), variance = hvd_optional_value(running_variance);
    if (hvd_tensor_is_on_gpu(*input))
        hvd_norm_gpu_forward(results, *input, scale, shift, mean, variance, momentum, eps, true);
    else
        synchronise(results, *input, scale, shift, mean, variance, momentum, eps);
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

/* cuDNN's kernel has its own backward, so the native one runs instead. The fourth result is a workspace. */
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

/* Adds the part of the input's gradient that flows through the statistics. That part has the form of batch
 * norm with another weight and bias. */
static void add_indirect(Tensor *results, Tensor x, Tensor scale, Tensor mean, Tensor variance, Tensor saved,
                         double count)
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
    if (!hvd_ok(hvd_norm_sum(&(HvdArray){sums, 2 * channels, HVD_F64})))
        memset(sums, 0, 2 * (size_t)channels * sizeof *sums);
    for (int64_t i = 0; i < channels; i++) {
        double factor = -scales[i] * inverses[i] / count;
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

static void derive(Tensor *results, Tensor gradient, Tensor input, Tensor given, Tensor mean, Tensor saved,
                   double count, uint32_t wanted)
{
    OWNED Tensor x = hvd_norm_widened(input, input);
    OWNED Tensor incoming = hvd_norm_widened(gradient, x);
    OWNED Tensor scale = given ? hvd_norm_widened(given, x) : hvd_tensor_filled_like(mean, 1);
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
        add_indirect(results, x, scale, mean, variance, saved, count);
}

void hvd_norm_sharded_backward(const HvdOperation *operation, int64_t length)
{
    const HvdValue *given = hvd_values(operation->stack);
    if (!given[7].flag || !hvd_policy.sync_norm) {
        hvd_operation_run(operation);
        return;
    }
    NO_GRAD;
    Tensor input = hvd_value_tensor(&given[1]), results[3];
    OWNED Tensor mean = hvd_norm_widened(hvd_value_tensor(&given[5]), input);
    Tensor gradient = hvd_value_tensor(&given[0]), weight = hvd_value_tensor(&given[2]),
           saved = hvd_value_tensor(&given[6]);
    int64_t count = hvd_tensor_count(input) / hvd_tensor_size(input, 1) / hvd_tensor_size(input, 0) * length;
    bool for_input = hvd_values(hvd_value_list(&given[9]))->flag;
    if (hvd_tensor_is_on_gpu(input)) {
        hvd_norm_gpu_backward(results, gradient, input, weight, mean, saved, count, for_input);
    } else {
        OWNED Tensor inverses = hvd_tensor_converted(saved, TORCH_DOUBLE);
        derive(results, gradient, input, weight, mean, inverses, (double)count, for_input ? FOR_INPUT : 0);
    }
    hvd_operation_answer(operation, results, 3);
}

static bool backward(Tensor *results, const Tensor *gradient, const Tensor *input, Maybe weight,
                     Maybe saved_mean, Maybe saved_inverses, uint32_t wanted)
{
    Tensor saved = hvd_torch_attached() ? hvd_optional_value(saved_inverses) : NULL;
    if (!saved || hvd_tensor_count(saved) <= hvd_tensor_size(*input, 1))
        return false;
    if (hvd_torch.grad_enabled())
        hvd_torch_refuse(
            "the program takes a second derivative through batch norm, which cannot be done over "
            "all ranks; with sync_batchnorm = off in [optimizer] each uses its own statistics");
    UNSEEN;
    Tensor scale = hvd_optional_value(weight), mean = hvd_optional_value(saved_mean);
    if (hvd_tensor_is_on_gpu(*input))
        hvd_norm_gpu_backward(results, *gradient, *input, scale, mean, saved, 0, wanted & FOR_INPUT);
    else
        derive(results, *gradient, *input, scale, mean, saved, values(saved)[hvd_tensor_count(saved) - 1],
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

/* Instance norm calls batch norm on a reshaped batch, but needs no samples from other ranks. */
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
