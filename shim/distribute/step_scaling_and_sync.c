/* A training step: which batch it runs on, and the weight of its gradients. */
#include "shim/replica/internal.h"
#include "shim/replica/interrupt.h"
#include "shim/replica/pause.h"
#include "shim/replica/survival.h"

enum { ADVICE_AFTER = 32, SURVEYS_IN_A_ROW = 3 };

static int64_t open_passes; /* whose gradients are still this rank's own */
static uint64_t survey_until;
static double whole_loss;

int hvd_step_is_unsure(void)
{
    if (hvd_replica.step.identified)
        return false;
    if (hvd_ranks_own_data())
        return hvd_replica.step.uniform && hvd_training.passes < ADVICE_AFTER;
    return hvd_replica.share.size != 0;
}

int hvd_step_looks_sliced(const HvdInput *input)
{
    const HvdBatch *share = &hvd_replica.share;
    return !hvd_ranks_own_data() && !hvd_replica.step.uniform &&
           hvd_replica.step.batch.division != HVD_WHOLE && input->rows == share->count &&
           input->rows != share->size && input->rows != hvd_replica.ragged_size;
}

void hvd_step_doubt(void)
{
    hvd_replica.step.identified &= hvd_ranks_own_data();
}

/* The program has transformed its batch, and may have read ahead. A whole batch is the same on every rank. */
static int identify(const HvdInput *input)
{
    const HvdBatch *share = &hvd_replica.share;
    HvdCall mine = {.kind = HVD_CALL_INPUT, .digest = input->digest};
    mine.values[0] = input->rows == share->count || input->columns == share->count;
    mine.values[1] = (double)input->rows;
    if (hvd_roll_call(mine) < 0)
        return -1;
    bool same = hvd_roll_agrees(), fits = true, same_rows = true;
    hvd_replica.step.uniform &= same;
    if (hvd_ranks_own_data())
        return 0;
    HVD_EACH_CALL (call) {
        fits &= call->values[0] != 0;
        same_rows &= call->values[1] == mine.values[1];
    }
    /* Constants such as positions are the same too, and random inputs differ although they are whole. */
    bool whole_size = same_rows && (input->rows == share->size || input->rows == hvd_replica.ragged_size);
    const HvdBatch *latest = &hvd_replica.step.batch;
    bool left_behind = latest->division == HVD_WHOLE && input->rows != latest->size;
    if (same && (whole_size || (!fits && input->is_float)))
        hvd_replica.step.batch = (HvdBatch){HVD_WHOLE, input->rows, 0, input->rows};
    else if (!same && (fits || !whole_size || left_behind))
        hvd_replica.step.batch = *share;
    return 0;
}

int hvd_step_forward(const HvdBatch *batch, const HvdInput *input)
{
    if (!input->training && (hvd_ranks_own_data() || hvd_policy.partition == HVD_PARTITION_ALTERNATE))
        return batch && batch->division != HVD_WHOLE;
    if (!input->training)
        return batch ? batch->division != HVD_WHOLE
                     : hvd_step_is_divided() &&
                           (hvd_is_slice_size(input->rows) || hvd_is_slice_size(input->columns));
    if (batch)
        hvd_replica.step.batch = *batch;
    if ((!batch || hvd_ranks_own_data()) && hvd_step_is_unsure() && identify(input) < 0)
        return -1;
    hvd_replica.step.identified = hvd_replica.step.forwarded = true;
    hvd_replica.step.any_divided |= hvd_step_is_divided();
    return hvd_step_is_divided();
}

int hvd_step_due(void)
{
    uint64_t passes = hvd_training.passes, interval = (uint64_t)hvd_replica.config->guard_interval;
    bool weights = passes % interval == 0 || (passes < interval && !(passes & (passes - 1)));
    /* It takes two looks to see that a tensor outlives its batch. */
    if (weights || hvd_feeds_have_newcomer())
        survey_until = passes + SURVEYS_IN_A_ROW;
    return (weights ? HVD_DUE_WEIGHTS : 0) | (passes < survey_until ? HVD_DUE_SURVEY : 0);
}

static void predivide(HvdPass *pass)
{
    int64_t setting = hvd_replica.config->optimizer_predivide;
    double ratio = setting == HVD_PREDIVIDE_AUTO ? 1 : hvd_replica.size / ((double)setting / HVD_FACTOR_ONE);
    pass->before_sum *= ratio;
    pass->after_sum /= ratio;
}

static double weight_of(const HvdCall *call, double total)
{
    return total ? call->values[0] / total : 0;
}

/* Sets pass->share and pass->carry, and finds the whole loss. Returns how many ranks contribute. */
static double weigh(HvdPass *pass)
{
    double total = 0, active = 0, mean = 0, sum = 0, present = 0;
    bool same_loss = true, same_site = true;
    HVD_EACH_CALL (call) {
        total += call->values[0];
        active += call->values[0] != 0;
        present++;
        same_loss &= call->values[1] == pass->loss;
        same_site &= call->site == pass->site;
    }
    HVD_EACH_CALL (call) {
        mean += call->values[0] ? weight_of(call, total) * call->values[1] : 0;
        sum += call->values[1];
    }
    pass->share = hvd_policy.partition == HVD_PARTITION_SLICE
                      ? hvd_policy.share
                      : weight_of(&hvd_replica.calls[hvd_replica.rank], total);
    pass->carry = 1 / present;
    hvd_replica.step.site = same_site ? pass->site : 0;
    if (hvd_policy.sums_losses && pass->divided && hvd_policy.partition == HVD_PARTITION_SLICE)
        whole_loss = sum;
    else
        whole_loss = same_loss ? pass->loss : mean;
    return active;
}

/* Not a reason to stop: it may only be augmentation from a generator that cannot be seeded from outside. */
static void compare_samples(void)
{
    static bool warned;
    double first = hvd_replica.calls->values[2];
    HVD_EACH_CALL (call) {
        if (first && call->values[2] && call->values[2] != first && !warned) {
            hvd_replica_warn(
                "a loader's first batch differs between the ranks. If their data sets differ, in order or in "
                "how they were split, samples are repeated and left out; seed what builds them with a fixed "
                "number");
            warned = true;
        }
    }
}

/* The roll call before a pass. Returns how many ranks contribute. */
static double meet(HvdPass *pass)
{
    if (hvd_replica_join() < 0 || (!hvd_replica.rank && hvd_pause_is_due()))
        return -1;
    if (!hvd_training.passes) /* the program may have set its handlers since the ranks met */
        hvd_interrupts_watch();
    bool slicing = hvd_policy.partition == HVD_PARTITION_SLICE;
    HvdCall mine = {.kind = HVD_CALL_BACKWARD,
                    .digest = pass->model_digest,
                    .weights_digest = pass->weights_digest,
                    .site = pass->site};
    mine.values[0] = slicing ? hvd_policy.share : hvd_step_is_active();
    mine.values[1] = pass->loss;
    mine.values[2] = hvd_ranks_own_data() ? 0 : (double)(uint32_t)pass->sample_digest;
    if (hvd_roll_call(mine) < 0)
        return -1;
    if (!hvd_roll_agrees())
        return hvd_replica_fail(
            "the ranks train different sets of parameters; the program must build the same model on each");
    compare_samples();
    return weigh(pass);
}

static int call_roll(HvdPass *pass, bool accumulates)
{
    const HvdConfig *config = hvd_replica.config;
    if (hvd_replica_join() < 0)
        return -1;
    pass->divided = hvd_replica.step.forwarded ? hvd_replica.step.any_divided : hvd_step_is_divided();
    double active = meet(pass);
    if (active < 0)
        return -1;
    bool slicing = hvd_policy.partition == HVD_PARTITION_SLICE;
    if (!pass->from_scalar && pass->divided && slicing &&
        config->optimizer_loss_reduction == HVD_REDUCTION_AUTO)
        return hvd_replica_fail(
            "the program starts backward from a tensor and a gradient of its own. Set loss_reduction in "
            "[optimizer]: to mean if it divides that gradient by the batch's size, else to sum");
    double weight = slicing && hvd_policy.sums_losses && pass->divided ? 1 : pass->share;
    double op = config->optimizer_op == HVD_COMBINE_SUM ? active : 1;
    pass->root = weight;
    pass->before_sum = pass->after_sum = 1;
    if (hvd_policy.adasum) {
        pass->root = pass->share ? weight / pass->share : 1;
    } else if (accumulates && config->optimizer_backward_passes_per_step > 1) {
        pass->root *= op;
    } else {
        pass->after_sum = op;
        /* A whole pass then overflows in half precision exactly when it would in one process. */
        if (!pass->divided) {
            pass->root = 1;
            pass->before_sum = weight;
        }
    }
    predivide(pass);
    return 0;
}

static void choose_role(HvdPass *pass)
{
    int64_t per_step = hvd_replica.config->optimizer_backward_passes_per_step;
    if (hvd_policy.adasum)
        pass->role = HVD_PASS_LOCAL;
    else if (per_step == 1)
        pass->role = HVD_PASS_REDUCES;
    else
        pass->role = !open_passes                 ? HVD_PASS_OPENS
                     : open_passes + 1 < per_step ? HVD_PASS_ADDS
                                                  : HVD_PASS_CLOSES;
    open_passes = pass->role == HVD_PASS_OPENS || pass->role == HVD_PASS_ADDS ? open_passes + 1 : 0;
}

int hvd_step_backward(HvdPass *pass)
{
    if (call_roll(pass, true) < 0)
        return -1;
    choose_role(pass);
    return 0;
}

int hvd_step_backward_sharded(HvdPass *pass, int64_t accumulates)
{
    const HvdConfig *config = hvd_replica.config;
    hvd_replica.has_shards = true;
    double active = meet(pass);
    if (active < 0)
        return -1;
    pass->root = pass->before_sum = pass->after_sum = 1;
    if (config->optimizer_op == HVD_COMBINE_SUM)
        *(accumulates && hvd_policy.defers_sums ? &pass->root : &pass->after_sum) = active;
    predivide(pass);
    if (accumulates)
        choose_role(pass);
    return 0;
}

int hvd_step_derive(HvdPass *pass)
{
    return call_roll(pass, false);
}

int hvd_step_backward_end(HvdPass *pass)
{
    pass->loss = whole_loss;
    hvd_training.passes++;
    hvd_training.divided_passes += pass->divided != 0;
    const HvdBatch *batch = &hvd_replica.step.batch;
    hvd_training.samples +=
        (uint64_t)batch->size *
        (batch->division == HVD_ALTERNATED || hvd_ranks_own_data() ? (uint64_t)hvd_policy.size : 1);
    hvd_training.own_samples += (uint64_t)batch->count;
    hvd_feeds_credit();
    hvd_survival_end_pass();
    hvd_replica.step.identified = hvd_replica.step.forwarded = false;
    hvd_replica.step.any_divided = false;
    if (hvd_training.passes == ADVICE_AFTER && (!hvd_training.divided_passes || hvd_ranks_own_data()))
        hvd_feeds_advise();
    return hvd_replica_check(HVD_OK);
}

int hvd_step_flush(HvdPass *pass)
{
    if (!open_passes)
        return 0;
    open_passes = 0;
    pass->before_sum = pass->after_sum = 1;
    predivide(pass);
    return 1;
}

/* Newton's method, because libm would be loaded into every process for this one root. */
static double root_of(double square)
{
    double root = square;
    for (int i = 0; i < 64; i++)
        root = (root + square / root) / 2;
    return root;
}

double hvd_step_optimizer(uint64_t hyperparameters_digest, int64_t step)
{
    const HvdConfig *config = hvd_replica.config;
    hvd_replica.hyperparameters_digest = hvd_mix(hvd_replica.hyperparameters_digest, hyperparameters_digest);
    double scale = (double)config->optimizer_lr_scale / HVD_FACTOR_ONE;
    double ranks = (double)hvd_policy.size;
    if (config->optimizer_lr_scale < 0)
        scale = config->optimizer_lr_scale == HVD_LR_LINEAR ? ranks : root_of(ranks);
    return step < config->optimizer_lr_warmup
               ? 1 + (scale - 1) * (double)step / (double)config->optimizer_lr_warmup
               : scale;
}
