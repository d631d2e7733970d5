/* The samplers' batches of indices are divided, so a rank loads only its own samples.
 *
 * A loader with workers asks for its batches some calls before the program gets them. How many shows at the
 * first backward pass of an epoch, and batches are then reported that much later. */
#include "intercept/libtorch/internal.h"

#include <stdlib.h>
#include <sys/param.h>

enum { HISTORY = 512, MOST_FEEDS = 32, MOST_RESTING = 64, DIGESTED_BYTES = 4096 };

typedef struct {
    HvdBatch batch; /* its size is 0 after the last */
    uint64_t digest;
    bool training;
} Planned;

typedef struct {
    void *sampler;
    int64_t number;
    uint64_t used, calls, lag; /* `calls` since its reset */
    bool knows_lag, has_fed, is_open;
    Planned history[HISTORY];
    size_t *latest, latest_count; /* to repeat when other ranks have more */
} Feed;

/* An optional<vector<size_t>> */
typedef struct {
    void *words[4];
} Indices;

typedef Indices *Next(Indices *, void *sampler, size_t size);

static Feed *feeds[MOST_FEEDS], *current;
static HvdBatch delivered;

/* Modules that the program has put into evaluation mode since the last backward pass. */
static const void *resting[MOST_RESTING];
static size_t resting_count;

static HvdVector *list_of(Indices *indices)
{
    bool has_value = *(bool *)&indices->words[hvd_torch.flag_first ? 0 : 3];
    return has_value ? (HvdVector *)&indices->words[hvd_torch.flag_first] : NULL;
}

static uint64_t digest_of(uint64_t digest, const HvdVector *list)
{
    return hvd_digest(digest, list->begin, HVD_VECTOR_LENGTH(list, char));
}

static void set_divided(bool divided)
{
    hvd_trainer.divided = divided;
    hvd_random_use_own(divided);
}

static void close_feed(Feed *feed)
{
    if (feed->is_open)
        hvd_feed_pause(feed->number, true);
    feed->is_open = false;
}

/* A sampler that has handed out nothing is a new one, though it may lie where an old one did. */
static Feed *feed_of(void *sampler, bool is_new)
{
    static uint64_t uses;
    Feed **place = NULL, **stalest = feeds;
    for (Feed **feed = feeds; feed < feeds + MOST_FEEDS; feed++) {
        place = *feed && (*feed)->sampler == sampler ? feed : place;
        stalest = *stalest && (!*feed || (*feed)->used < (*stalest)->used) ? feed : stalest;
    }
    if (!place || is_new) {
        place = place ? place : stalest;
        if (*place) {
            close_feed(*place);
            free((*place)->latest);
        }
        *place = *place ? *place : hvd_torch_grow(NULL, 0, sizeof **place);
        **place = (Feed){.sampler = sampler, .number = hvd_ok(hvd_feed_open())};
    }
    (*place)->used = ++uses;
    return *place;
}

/* This rank's of the next N batches. If too few are left, it is a repeat with no weight. */
static void take_turn(Planned *planned, Indices *indices, Next *next, void *sampler, size_t size)
{
    int64_t taken = 1;
    for (Indices other; taken < hvd_policy.size && list_of(next(&other, sampler, size)); taken++) {
        planned->digest = digest_of(planned->digest, list_of(&other));
        hvd_torch.operator_delete(list_of(taken == hvd_policy.rank ? indices : &other)->begin);
        if (taken == hvd_policy.rank)
            *indices = other;
    }
    planned->batch.count = hvd_policy.rank < taken ? planned->batch.size : 0;
}

/* Where ranks have data of their own, one that has run out goes on with the others. */
static bool repeat(Feed *feed, Indices *indices, bool training)
{
    static void *_Atomic operator_new;
    HvdVector *list = list_of(indices);
    if (hvd_policy.partition < HVD_PARTITION_RESEED)
        return false;
    if (list) {
        feed->latest_count = HVD_VECTOR_LENGTH(list, size_t);
        feed->latest = hvd_torch_grow(feed->latest, feed->latest_count, sizeof(size_t));
        memcpy(feed->latest, list->begin, feed->latest_count * sizeof(size_t));
    }
    if (!hvd_ok(hvd_feed_continues(feed->number, training, list != NULL)) || list || !feed->latest)
        return false;
    size_t bytes = feed->latest_count * sizeof(size_t);
    char *copy =
        memcpy(((void *(*)(size_t))hvd_symbol_real(&operator_new, "_Znwm"))(bytes), feed->latest, bytes);
    *(bool *)&indices->words[hvd_torch.flag_first ? 0 : 3] = true;
    *(HvdVector *)&indices->words[hvd_torch.flag_first] = (HvdVector){copy, copy + bytes, copy + bytes};
    return true;
}

static Planned plan(Feed *feed, Indices *indices, Next *next, size_t size)
{
    Planned planned = {.training = hvd_torch.grad_enabled() && !resting_count};
    bool repeats = repeat(feed, indices, planned.training);
    HvdVector *list = list_of(indices);
    if (!list)
        return planned;
    planned.batch.size = (int64_t)HVD_VECTOR_LENGTH(list, size_t);
    planned.digest = digest_of(0, list);
    int64_t division = hvd_ok(hvd_feed_plan(feed->number, planned.training, 1, &planned.batch));
    if (division == HVD_ALTERNATED) {
        take_turn(&planned, indices, next, feed->sampler, size);
    } else if (division == HVD_SLICED) {
        memmove(list->begin, (size_t *)list->begin + planned.batch.first,
                (size_t)planned.batch.count * sizeof(size_t));
        list->end = (size_t *)list->begin + planned.batch.count;
    }
    planned.batch.count *= !repeats;
    return planned;
}

static void deliver(Feed *feed, const Planned *planned)
{
    if (!hvd_trainer.divided || !planned->training || !planned->batch.size)
        hvd_terms_clear();
    hvd_trainer.losses = hvd_trainer.divisions = hvd_mix(0, (uint64_t)feed->number);
    hvd_trainer.batches += planned->batch.size != 0;
    hvd_optimizers_note_batch();
    delivered = planned->batch;
    if (!delivered.size) {
        close_feed(feed);
        set_divided(false);
        return;
    }
    if (planned->training && hvd_trainer.has_optimizer && !feed->has_fed)
        hvd_known_equalise(false);
    feed->is_open = true;
    current = planned->training ? feed : current;
    set_divided(hvd_ok(hvd_feed_deliver(feed->number, planned->training, &delivered, planned->digest)));
}

static Indices *next_batch(Next *next, Indices *indices, void *sampler, size_t size)
{
    if (!hvd_torch_follows())
        return next(indices, sampler, size);
    UNSEEN;
    Feed *feed = feed_of(sampler, false);
    hvd_trainer.has_sampler = true;
    next(indices, sampler, size);
    feed->history[feed->calls++ % HISTORY] = plan(feed, indices, next, size);
    if (feed->calls > feed->lag)
        deliver(feed, &feed->history[(feed->calls - 1 - feed->lag) % HISTORY]);
    return indices;
}

static void reset(void (*real)(void *, void *, void *), size_t (*position)(void *), void *sampler, void *a,
                  void *b)
{
    if (hvd_torch_follows()) {
        Feed *feed = feed_of(sampler, position(sampler) == 0);
        close_feed(feed);
        feed->calls = 0;
        feed->has_fed = false;
        set_divided(false);
        hvd_random_divide_helpers();
    }
    real(sampler, a, b);
}

#define SAMPLERS "5torch4data8samplers"
#define SAMPLER(function, name)                                                                             \
    HVD_HOOK(Indices *, function##_next, "_ZN" SAMPLERS name "4nextEm", Indices *indices, void *sampler,    \
             size_t size)                                                                                   \
    {                                                                                                       \
        return next_batch(REAL(function##_next), indices, sampler, size);                                   \
    }                                                                                                       \
    HVD_HOOK2(void, function##_reset, "_ZN" SAMPLERS name "5resetESt8optionalImE",                          \
              "_ZN" SAMPLERS name "5resetEN3c108optionalImEE", void *sampler, void *a, void *b)             \
    {                                                                                                       \
        static void *_Atomic position;                                                                      \
        reset(REAL(function##_reset), hvd_symbol_real(&position, "_ZNK" SAMPLERS name "5indexEv"), sampler, \
              a, b);                                                                                        \
    }

SAMPLER(hvd_random_sampler, "13RandomSampler")
SAMPLER(hvd_sequential_sampler, "17SequentialSampler")
SAMPLER(hvd_distributed_random_sampler, "24DistributedRandomSampler")
SAMPLER(hvd_distributed_sequential_sampler, "28DistributedSequentialSampler")

void hvd_samplers_note_backward(void)
{
    resting_count = 0;
    if (!current || current->has_fed || !current->calls)
        return;
    /* An epoch that skips its first batches looks like a longer lag. */
    uint64_t lag = MIN(current->calls, HISTORY) - 1;
    current->lag = current->knows_lag ? MIN(lag, current->lag) : lag;
    current->knows_lag = current->has_fed = true;
}

/* The ranks compare their inputs, so a misjudged lag does no harm. */
void hvd_input_report(Tensor tensor)
{
    HvdInput input = {true, hvd_tensor_size(tensor, 0), hvd_tensor_size(tensor, 1), true, 0};
    bool is_whole = delivered.division == HVD_WHOLE && delivered.size && input.rows == delivered.size;
    if (hvd_step_is_unsure())
        input.digest = hvd_tensor_digest(0, tensor, DIGESTED_BYTES);
    hvd_trainer.divided = hvd_ok(hvd_step_forward(is_whole ? &delivered : NULL, &input));
}

static void set_mode(void (*real)(void *, bool), void *module, bool training)
{
    if (hvd_torch_follows()) {
        size_t at = 0;
        while (at < resting_count && resting[at] != module)
            at++;
        if (training && at < resting_count)
            resting[at] = resting[--resting_count];
        else if (!training && at == resting_count && at < MOST_RESTING)
            resting[resting_count++] = module;
    }
    UNSEEN; /* it calls its children's */
    real(module, training);
}

HVD_HOOK(void, hvd_module_train, "_ZN5torch2nn6Module5trainEb", void *module, bool training)
{
    set_mode(REAL(hvd_module_train), module, training);
}

HVD_HOOK(void, hvd_script_train, "_ZN5torch3jit6Module5trainEb", void *module, bool training)
{
    set_mode(REAL(hvd_script_train), module, training);
}
