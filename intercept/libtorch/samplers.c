/* The samplers. With plain batches their indices are divided, so a rank loads only its own samples.
 * A loader with workers asks for its batches `max_jobs` calls before the program gets them, so they are
 * reported that much later. */
#include "intercept/libtorch/sharded.h"

#include <stdlib.h>
#include <sys/param.h>

enum { MOST_FEEDS = 32, INVALID_BYTE = 0x7f };

typedef struct {
    void *sampler;
    int64_t number;
    HvdLoaderOptions *loader; /* valid only during a call of the sampler */
    bool is_opaque, drops_last, is_open;
    uint64_t used;
    size_t calls, lag; /* in this epoch */
    HvdDelivery *history;
    size_t history_length;
    uint64_t sliced, passes_before; /* batches in this epoch; divided passes before it */
    size_t *latest, latest_count;   /* to repeat when other ranks have more */
} Feed;

/* An optional<vector<size_t>> */
typedef struct {
    void *words[4];
} Indices;

typedef Indices *Next(Indices *, void *sampler, size_t size);

static Feed feeds[MOST_FEEDS];

static HvdVector *list_of(Indices *indices)
{
    bool has_value = *(bool *)&indices->words[hvd_torch.flag_first ? 0 : 3];
    return has_value ? (HvdVector *)&indices->words[hvd_torch.flag_first] : NULL;
}

static uint64_t digest_of(uint64_t digest, const HvdVector *list)
{
    return hvd_digest(digest, list->begin, HVD_VECTOR_LENGTH(list, char));
}

static void check_used(Feed *feed)
{
    static bool warned;
    if (feed->sliced > 1 && feed->passes_before == hvd_training.divided_passes && !warned) {
        hvd_replica_warn("the program took slices of a training loader's batches, and trained on none. If it "
                         "skips batches that are not full, use drop_last instead, or set partition = "
                         "alternate in [data]. If it only counts or evaluates, each rank has seen one slice; "
                         "under eval() or NoGradGuard it would have seen all");
        warned = true;
    }
    feed->sliced = 0;
    feed->passes_before = hvd_training.divided_passes;
}

void hvd_samplers_check_used(void)
{
    for (Feed *feed = feeds; feed < feeds + MOST_FEEDS; feed++)
        check_used(feed);
}

static void close_feed(Feed *feed)
{
    if (feed->is_open)
        hvd_batches_end(feed->number);
    feed->is_open = false;
    check_used(feed);
}

static void open_feed(Feed *feed, void *sampler)
{
    close_feed(feed);
    free(feed->latest);
    free(feed->history);
    *feed = (Feed){.sampler = sampler, .number = hvd_ok(hvd_feed_open())};
    feed->is_opaque = !hvd_loader_find(sampler, &feed->loader);
    if (feed->is_opaque)
        hvd_feed_obstacle("a data loader is laid out in a way that the shim does not know");
    if (feed->loader) {
        feed->drops_last = feed->loader->drop_last;
        feed->lag = feed->loader->workers ? feed->loader->max_jobs : 0;
        feed->loader->in_order = true; /* or the ranks would work on parts of different batches */
    }
    if (feed->lag && !hvd_trainer.shards)
        hvd_feed_obstacle("each new data loader with workers runs its first max_jobs + 1 batches whole");
    feed->history_length = feed->lag + 1;
    feed->history = hvd_torch_grow(NULL, feed->lag, sizeof *feed->history);
}

/* A sampler that has handed out nothing is a new one, though it may lie where an old one did. */
static Feed *feed_of(void *sampler, bool is_new)
{
    static uint64_t uses;
    Feed *found = NULL, *stalest = feeds;
    for (Feed *feed = feeds; feed < feeds + MOST_FEEDS; feed++) {
        found = feed->sampler == sampler ? feed : found;
        stalest = feed->used < stalest->used ? feed : stalest;
    }
    if (!found || is_new)
        open_feed(found = found ? found : stalest, sampler);
    found->used = ++uses;
    return found;
}

/* The loader would take a slice for a short last batch. So while it is given slices, we drop that in its
 * place. */
static void let_loader_drop(const Feed *feed, bool allowed)
{
    if (feed->drops_last)
        feed->loader->drop_last = allowed;
}

static HvdVector *fetch(const Feed *feed, Indices *indices, Next *next, size_t size)
{
    HvdVector *list = list_of(next(indices, feed->sampler, size));
    if (!list || !feed->drops_last || HVD_VECTOR_LENGTH(list, size_t) == size)
        return list;
    hvd_torch.operator_delete(list->begin);
    *indices = (Indices){0};
    return NULL;
}

/* This rank's of the next N batches. If too few are left, it is a repeat with no weight. */
static void take_turn(const Feed *feed, HvdDelivery *planned, Indices *indices, Next *next, size_t size)
{
    int64_t taken = 1;
    for (Indices other; taken < hvd_policy.size && fetch(feed, &other, next, size); taken++) {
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

static HvdDelivery plan(Feed *feed, Indices *indices, Next *next, size_t size)
{
    HvdDelivery planned = {.feed = feed->number, .training = hvd_is_training()};
    fetch(feed, indices, next, size);
    bool repeats = repeat(feed, indices, planned.training);
    HvdVector *list = list_of(indices);
    if (!list)
        return planned;
    planned.batch.size = (int64_t)HVD_VECTOR_LENGTH(list, size_t);
    planned.digest = digest_of(0, list);
    planned.batch.count = planned.batch.size;
    int64_t division = feed->is_opaque
                           ? HVD_WHOLE
                           : hvd_ok(hvd_feed_plan(feed->number, planned.training, 1, &planned.batch));
    if (division == HVD_ALTERNATED) {
        take_turn(feed, &planned, indices, next, size);
    } else if (division == HVD_SLICED) {
        memmove(list->begin, (size_t *)list->begin + planned.batch.first,
                (size_t)planned.batch.count * sizeof(size_t));
        list->end = (size_t *)list->begin + planned.batch.count;
        /* A program that reads on, to the size that it asked for, must fail rather than train on these. */
        memset(list->end, INVALID_BYTE, (size_t)(planned.batch.size - planned.batch.count) * sizeof(size_t));
    }
    planned.batch.count *= !repeats;
    return planned;
}

static void deliver(Feed *feed, size_t call)
{
    HvdDelivery delivery = feed->history[call % feed->history_length];
    if (!delivery.batch.size) {
        close_feed(feed);
        return;
    }
    /* With workers, the program makes no call that tells it that the epoch is over. */
    delivery.is_last = feed->lag && !feed->history[(call + 1) % feed->history_length].batch.size;
    if (delivery.training && hvd_trainer.has_optimizer && !feed->is_open)
        hvd_known_equalise(false);
    feed->is_open = true;
    feed->sliced += delivery.batch.division == HVD_SLICED;
    hvd_batch_begin(&delivery);
    if (delivery.is_last && !delivery.training)
        hvd_feed_pause(feed->number, true);
}

static Indices *watch_batch(Indices *indices, size_t size)
{
    bool trains = list_of(indices) && hvd_is_training();
    hvd_dispatch_watch();
    hvd_lockstep_note_batch((int64_t)size, trains);
    hvd_trainer.batches += trains;
    return indices;
}

static Indices *next_batch(Next *next, Indices *indices, void *sampler, size_t size)
{
    if (!hvd_torch_follows())
        return next(indices, sampler, size);
    UNSEEN;
    Feed *feed = feed_of(sampler, false);
    hvd_trainer.has_sampler = true;
    if (hvd_trainer.shards)
        return watch_batch(next(indices, sampler, size), size);
    size_t call = feed->calls++;
    HvdDelivery planned = feed->history[call % feed->history_length] = plan(feed, indices, next, size);
    let_loader_drop(feed, planned.batch.division != HVD_SLICED);
    if (call >= feed->lag)
        deliver(feed, call - feed->lag);
    else if (!planned.batch.size) /* the loader has asked for all in advance */
        feed->lag = feed->calls;
    return indices;
}

static void reset(void (*real)(void *, void *, void *), size_t (*position)(void *), void *sampler, void *a,
                  void *b)
{
    if (hvd_torch_follows()) {
        Feed *feed = feed_of(sampler, position(sampler) == 0);
        close_feed(feed);
        let_loader_drop(feed, true);
        feed->calls = 0;
        feed->lag = feed->history_length - 1;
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

/* The only sign that a program has left its loop early, for good. The other samplers' are inline. */
HVD_HOOK(void, hvd_random_sampler_end, "_ZN" SAMPLERS "13RandomSamplerD1Ev", void *sampler)
{
    for (Feed *feed = feeds; hvd_torch_follows() && feed < feeds + MOST_FEEDS; feed++)
        if (feed->sampler == sampler)
            close_feed(feed);
    REAL(hvd_random_sampler_end)(sampler);
}
