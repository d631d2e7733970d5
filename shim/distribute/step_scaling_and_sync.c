/* A training step: the weight of its gradients, when they are summed, and the learning rate's factor. */
#include "shim/distribute/elastic/fault_tolerance.h"
#include "shim/distribute/elastic/interrupt.h"
#include "shim/distribute/elastic/pause.h"
#include "shim/distribute/internal.h"

enum { SURVEYS_IN_A_ROW = 3 };

static int64_t open_passes; /* whose gradients are still this rank's own */
static uint64_t survey_until, last_site;
static double whole_loss;
static double open_factor = 1; /* what the open passes' gradients lack */

uint64_t hvd_step_site(void)
{
    return last_site;
}

int hvd_step_due(void)
{
    uint64_t passes = hvd_training.passes, interval = (uint64_t)hvd_connection->config->guard_interval;
    bool weights = passes % interval == 0 || (passes < interval && !(passes & (passes - 1)));
    /* It takes two surveys to see that a tensor outlives its batch. */
    if (weights || hvd_loader_states_have_newcomer())
        survey_until = passes + SURVEYS_IN_A_ROW;
    return (weights ? HVD_DUE_WEIGHTS : 0) | (passes < survey_until ? HVD_DUE_SURVEY : 0);
}

static void predivide(HvdPass *pass)
{
    int64_t setting = hvd_connection->config->optimizer_predivide;
    double ratio =
        setting == HVD_PREDIVIDE_AUTO ? 1 : hvd_connection->size / ((double)setting / HVD_FACTOR_ONE);
    pass->before_sum *= ratio;
    pass->after_sum /= ratio;
}

/* Sets pass->share and pass->carry, and finds the whole loss. Returns how many ranks contribute. */
static double weigh(HvdPass *pass)
{
    double total = 0, active = 0, mean = 0, sum = 0, present = 0;
    bool same_loss = true, same_site = true;
    HVD_EACH_CALL (call) {
        total += call->backward.weight;
        active += call->backward.weight != 0;
        present++;
        same_loss &= call->backward.loss == pass->loss;
        same_site &= call->site == pass->site;
    }
    HVD_EACH_CALL (call) {
        mean += call->backward.weight ? call->backward.weight / total * call->backward.loss : 0;
        sum += call->backward.loss;
    }
    pass->share = hvd_policy.partition == HVD_PARTITION_SLICE ? hvd_policy.share
                  : total ? hvd_sync->calls[hvd_connection->rank].backward.weight / total
                          : 0;
    pass->carry = 1 / present;
    last_site = same_site ? pass->site : 0;
    if (hvd_policy.sums_losses && pass->divided && hvd_policy.partition == HVD_PARTITION_SLICE)
        whole_loss = sum;
    else
        whole_loss = same_loss ? pass->loss : mean;
    return active;
}

/* Warns if the ranks' first batches differ. That is no reason to stop: the cause may only be augmentation
 * from a generator that the shim cannot seed. */
static void compare_samples(void)
{
    static bool warned;
    double first = hvd_sync->calls->backward.sample_digest;
    HVD_EACH_CALL (call) {
        if (first && call->backward.sample_digest && call->backward.sample_digest != first && !warned) {
            hvd_distribute_warn(
                "a loader's first batch differs between the ranks. If their data sets differ, in order or in "
                "how they were split, samples are repeated and left out; seed what builds them with a fixed "
                "number");
            warned = true;
        }
    }
}

/* The consistency check before a pass. Returns how many ranks contribute. */
static double check_pass(HvdPass *pass)
{
    if (hvd_distribute_join() < 0 || (!hvd_connection->rank && hvd_pause_is_due()))
        return -1;
    if (!hvd_training.passes) /* the program may have set its handlers since the ranks joined */
        hvd_interrupts_watch();
    bool slicing = hvd_policy.partition == HVD_PARTITION_SLICE;
    HvdSyncRecord mine = {.kind = HVD_SYNC_BACKWARD,
                          .digest = pass->model_digest,
                          .weights_digest = pass->weights_digest,
                          .site = pass->site};
    mine.backward.weight = slicing ? hvd_policy.share : hvd_step_is_active();
    mine.backward.loss = pass->loss;
    mine.backward.sample_digest = hvd_ranks_own_data() ? 0 : (double)(uint32_t)pass->sample_digest;
    if (hvd_sync_check(mine) < 0)
        return -1;
    if (!hvd_sync_agrees())
        return hvd_distribute_fail(
            "the ranks train different sets of parameters; the program must build the same model on each");
    compare_samples();
    return weigh(pass);
}

/* A 16-bit loss would round a weight of 1/3 to 0.334. So its pass starts from a power of two, and the sum is
 * multiplied by the rest of the weight. That rest is the same on all ranks, and in passes that add up. */
static void keep_weight_exact(HvdPass *pass, double weight, bool is_deferred)
{
    double rest = pass->from_half && weight ? weight : 1;
    while (rest < 1)
        rest *= 2;
    if (is_deferred)
        rest = open_factor = open_passes ? open_factor : rest;
    pass->root /= rest;
    pass->carry /= rest;
    pass->after_sum *= rest;
}

static int begin_plain_pass(HvdPass *pass, bool accumulates)
{
    const HvdConfig *config = hvd_connection->config;
    if (hvd_distribute_join() < 0)
        return -1;
    pass->divided = hvd_current->forwarded ? hvd_current->any_divided : hvd_step_is_divided();
    double active = check_pass(pass);
    if (active < 0)
        return -1;
    bool is_slice = pass->divided && hvd_policy.partition == HVD_PARTITION_SLICE;
    if (is_slice && !pass->from_scalar && config->optimizer_loss_reduction == HVD_REDUCTION_AUTO)
        return hvd_distribute_fail(
            "the program starts backward from a tensor and a gradient of its own. Set loss_reduction in "
            "[optimizer]: to mean if it divides that gradient by the batch's size, else to sum");
    double op = hvd_policy.sums_ranks ? active : 1;
    pass->root = pass->before_sum = pass->after_sum = 1;
    if (hvd_policy.adasum) { /* each rank steps on its own estimate of the whole batch's gradient */
        pass->root = is_slice && hvd_policy.sums_losses ? 1 / pass->share : 1;
    } else if (accumulates && hvd_policy.defers_sums) {
        pass->root = pass->share * op;
        keep_weight_exact(pass, active ? op / active : 0, true);
    } else {
        pass->after_sum = op;
        /* If weighted afterwards, a whole pass overflows in half precision just when one process would. */
        *(pass->divided ? &pass->root : &pass->before_sum) = pass->share;
        keep_weight_exact(pass, pass->divided && active ? 1 / active : 0, false);
    }
    predivide(pass);
    return 0;
}

static void choose_role(HvdPass *pass)
{
    int64_t per_step = hvd_connection->config->optimizer_backward_passes_per_step;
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
    if (begin_plain_pass(pass, true) < 0)
        return -1;
    choose_role(pass);
    return 0;
}

int hvd_step_backward_sharded(HvdPass *pass, int64_t accumulates)
{
    hvd_current_use_shards();
    double active = check_pass(pass);
    if (active < 0)
        return -1;
    pass->root = pass->before_sum = pass->after_sum = 1;
    if (hvd_policy.sums_ranks)
        *(accumulates && hvd_policy.defers_sums ? &pass->root : &pass->after_sum) = active;
    predivide(pass);
    if (accumulates)
        choose_role(pass);
    return 0;
}

int hvd_step_derive(HvdPass *pass)
{
    return begin_plain_pass(pass, false);
}

int hvd_step_backward_end(HvdPass *pass)
{
    pass->loss = whole_loss;
    const HvdBatch *batch = &hvd_current->batch;
    int64_t batches = batch->division == HVD_ALTERNATED || hvd_ranks_own_data() ? hvd_policy.size : 1;
    hvd_training_add((HvdTraining){.passes = 1,
                                   .divided_passes = pass->divided != 0,
                                   .samples = (uint64_t)(batch->size * batches),
                                   .own_samples = (uint64_t)batch->count});
    hvd_loader_states_credit();
    hvd_fault_tolerance_end_pass();
    hvd_current_end_pass();
    if (hvd_training.passes == HVD_ADVICE_AFTER && (!hvd_training.divided_passes || hvd_ranks_own_data()))
        hvd_advise();
    return hvd_whole_check_pass() < 0 ? -1 : hvd_distribute_check(HVD_OK);
}

int hvd_step_flush(HvdPass *pass)
{
    if (!open_passes)
        return 0;
    open_passes = 0;
    pass->before_sum = 1;
    pass->after_sum = open_factor;
    predivide(pass);
    return 1;
}

double hvd_step_optimizer(uint64_t hyperparameters_digest, int64_t step)
{
    const HvdConfig *config = hvd_connection->config;
    hvd_sync_expect_hyperparameters(hyperparameters_digest);
    double scale = (double)config->optimizer_lr_scale / HVD_FACTOR_ONE;
    double ranks = (double)hvd_policy.size;
    if (config->optimizer_lr_scale < 0)
        scale = config->optimizer_lr_scale == HVD_LR_LINEAR ? ranks : __builtin_sqrt(ranks);
    return step < config->optimizer_lr_warmup
               ? 1 + (scale - 1) * (double)step / (double)config->optimizer_lr_warmup
               : scale;
}
