/* Hooks on torch::autograd::backward, which Tensor::backward calls, and on torch::autograd::grad. They weight
 * the loss, and return with the gradients of the whole batch. */
#include "intercept/libtorch/sharded/sharded.h"

#include <stdlib.h>

#define BACKWARD(optional) "_ZN5torch8autograd8backwardE" TENSOR_LIST "S7_" optional "bS7_"

enum { LOOKS_AT_BUFFERS = 3 };

static Tensor loss_of(const HvdVector *outputs)
{
    return hvd_tensors_count(outputs) == 1 && hvd_tensor_is_number(*hvd_tensors(outputs))
               ? *hvd_tensors(outputs)
               : NULL;
}

static Tensor given_for(const HvdVector *given, size_t index)
{
    return index < hvd_tensors_count(given) ? hvd_defined(hvd_tensors(given)[index]) : NULL;
}

/* A call that libtorch will reject is left to raise its error. */
static bool is_ours(const HvdVector *outputs, const HvdVector *given)
{
    if (!hvd_torch_must_follow() || hvd_trainer.in_backward || !hvd_tensors_count(outputs) ||
        (hvd_tensors_count(given) && hvd_tensors_count(given) != hvd_tensors_count(outputs)))
        return false;
    for (size_t i = 0; i < hvd_tensors_count(outputs); i++) {
        Tensor output = hvd_defined(hvd_tensors(outputs)[i]);
        if (!output || !hvd_torch.requires_grad(output) ||
            (!given_for(given, i) && hvd_tensor_count(output) != 1))
            return false;
    }
    return true;
}

static void free_weighted(HvdVector *list)
{
    for (size_t i = 0; i < hvd_tensors_count(list); i++)
        hvd_tensor_drop(&hvd_tensors(list)[i]);
    free(list->begin);
}

static HvdVector weighted(const HvdVector *outputs, const HvdVector *given, double factor)
{
    size_t count = hvd_tensors_count(outputs);
    Tensor *roots = hvd_torch_grow(NULL, count, sizeof *roots);
    for (size_t i = 0; i < count; i++)
        roots[i] = !given_for(given, i) ? hvd_tensor_filled_like(hvd_tensors(outputs)[i], factor)
                   : factor == 1        ? hvd_tensor_share(given_for(given, i))
                                        : hvd_tensor_times(given_for(given, i), factor);
    return (HvdVector){roots, roots + count, roots + count};
}

static HvdPass describe(const HvdVector *outputs)
{
    hvd_ok(hvd_distribute_join());
    hvd_modules_wake();
    if (!hvd_trainer.shards)
        hvd_input_report_root(*hvd_tensors(outputs));
    hvd_random_note_backward();
    HvdPass pass = {.model_digest = hvd_known_prepare(), .from_scalar = true};
    pass.site = hvd_mix(hvd_trainer.phase, pass.model_digest);
    pass.weights_digest = hvd_step_due() & HVD_DUE_WEIGHTS ? hvd_weights_digest() : 0;
    for (size_t i = 0; i < hvd_tensors_count(outputs); i++) {
        pass.from_scalar &= hvd_tensor_count(hvd_tensors(outputs)[i]) == 1;
        pass.from_half |= hvd_type_is_16_bit(hvd_tensor_type(hvd_tensors(outputs)[i]));
    }
    pass.loss = loss_of(outputs) && !hvd_trainer.shards ? hvd_number(loss_of(outputs)) : 0;
    pass.divided = hvd_lockstep->is_divided;
    return pass;
}

static void end_pass(HvdPass *pass, const HvdVector *outputs)
{
    double own_loss = pass->loss;
    bool follows_rank_0 = hvd_trainer.shards && hvd_policy.sync_norm;
    if (pass->divided)
        hvd_buffers_average(follows_rank_0 ? hvd_policy.rank == 0 : pass->share,
                            pass->weights_digest || hvd_training.divided_passes < LOOKS_AT_BUFFERS);
    hvd_ok(hvd_step_backward_end(pass));
    if (hvd_trainer.shards)
        hvd_lockstep_end_pass();
    if (loss_of(outputs) && pass->loss != own_loss)
        hvd_number_overwrite(loss_of(outputs), pass->loss);
    hvd_trainer.phase += hvd_trainer.phase % HVD_PHASES < HVD_PHASES - 1;
    hvd_trainer.batches += !hvd_trainer.has_sampler && !hvd_trainer.has_optimizer;
    if (hvd_trainer.last_batch)
        hvd_random_use_own(false);
}

static void carry_over(double factor)
{
    NO_GRAD;
    EACH_KNOWN (known)
        if (hvd_known_is_shared(known) && hvd_defined(*hvd_torch.gradient(known->tensor)))
            hvd_tensor_scale(*hvd_torch.gradient(known->tensor), factor);
}

/* If in_backward is still set here, the backward pass has thrown an exception. */
static void leave_backward(const bool *trains)
{
    bool threw = hvd_trainer.in_backward;
    hvd_trainer.in_backward = false;
    if (!threw || !*trains)
        return;
    hvd_distribute_refuse(NULL);
    hvd_reducer_give_back();
}

static void warn_of_no_model(void)
{
    static bool warned;
    if (!warned)
        hvd_distribute_warn(
            "a backward pass has reached only tensors that were made after its batch was taken. They count "
            "as inputs, so if they are weights, each rank now has its own; update weights in place");
    warned = true;
}

HVD_HOOK2(void, hvd_backward, BACKWARD("St8optionalIbE"), BACKWARD("N3c108optionalIbEE"),
          const HvdVector *outputs, const HvdVector *given, int64_t retain, bool create,
          const HvdVector *inputs)
{
    if (!is_ours(outputs, given)) {
        REAL(hvd_backward)(outputs, given, retain, create, inputs);
        return;
    }
    if (create && (!hvd_trainer.shards || hvd_policy.sums_ranks))
        hvd_torch_refuse(
            "backward() with create_graph needs partition = slice in [data], and op = average in "
            "[optimizer]");
    UNSEEN;
    HvdPass pass = describe(outputs);
    /* A gradient that is differentiated again stays a sharded tensor, and is added up when it is used. */
    pass.role = create ? HVD_PASS_LOCAL : HVD_PASS_REDUCES;
    hvd_ok(hvd_trainer.shards ? hvd_step_backward_sharded(&pass, false) : hvd_step_backward(&pass));
    if (pass.role == HVD_PASS_OPENS)
        carry_over(pass.carry);
    bool exchanges = pass.role == HVD_PASS_REDUCES || pass.role == HVD_PASS_CLOSES;
    HVD_FINALLY(free_weighted) HvdVector roots = weighted(outputs, given, pass.root);
    if (exchanges)
        hvd_reducer_begin(&pass, true);
    {
        SEEN;
        HVD_FINALLY(leave_backward) bool of_model = true;
        hvd_gpu_keep_backward_here(*hvd_tensors(outputs));
        hvd_trainer.in_backward = true;
        REAL(hvd_backward)(outputs, &roots, retain, create, inputs);
        hvd_trainer.in_backward = false;
    }
    if (exchanges && !hvd_reducer_finish() && pass.divided && !hvd_trainer.has_stepped && !hvd_trainer.shards)
        warn_of_no_model();
    end_pass(&pass, outputs);
    hvd_torch_record(NULL, NULL);
}

/* grad() returns its gradients and does not accumulate them, so those of parameters are summed here. */
HVD_HOOK2(HvdVector *, hvd_grad, STD_GRAD, C10_GRAD, HvdVector *found, const HvdVector *outputs,
          const HvdVector *inputs, const HvdVector *given, int64_t retain, bool create, bool unused)
{
    if (!is_ours(outputs, given))
        return REAL(hvd_grad)(found, outputs, inputs, given, retain, create, unused);
    UNSEEN;
    bool trains = false;
    for (size_t i = 0; i < hvd_tensors_count(inputs); i++) {
        const HvdKnown *known = hvd_known_find(hvd_tensors(inputs)[i]);
        trains |= known && hvd_known_is_shared(known) && (!create || known->role == HVD_PARAMETER);
    }
    if (trains && create && hvd_trainer.divided && hvd_policy.partition == HVD_PARTITION_SLICE)
        hvd_ok(hvd_refuse_second_order());
    trains &= !create && !hvd_policy.adasum;
    HvdPass pass = trains ? describe(outputs) : (HvdPass){.root = 1};
    if (trains)
        hvd_ok(hvd_trainer.shards ? hvd_step_backward_sharded(&pass, false) : hvd_step_derive(&pass));
    HVD_FINALLY(free_weighted) HvdVector roots = weighted(outputs, given, pass.root);
    {
        SEEN;
        HVD_FINALLY(leave_backward) bool of_model = trains;
        hvd_gpu_keep_backward_here(*hvd_tensors(outputs));
        hvd_trainer.in_backward = true;
        REAL(hvd_grad)(found, outputs, inputs, &roots, retain, create, unused);
        hvd_trainer.in_backward = false;
    }
    if (!trains)
        return found;
    hvd_reducer_sum_returned(&pass, inputs, found);
    end_pass(&pass, outputs);
    hvd_torch_record(inputs, found);
    return found;
}
