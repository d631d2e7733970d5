/* Which batches are divided, and how.
 *
 * A feed is left whole until it has been seen to lead to a backward pass. Whole is always right, only slower.
 */
#include "shim/base/slate.h"
#include "shim/replica/internal.h"
#include "shim/replica/interrupt.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

typedef struct {
    int64_t full_size; /* of its first batch */
    bool trains, running;
    bool was_short;    /* its last batch; one alone is just the end of an epoch */
    bool fresh;        /* has delivered since the last backward pass */
    uint64_t fed_step; /* the last step that it fed */
} Feed;

enum { NOBODY = -1 };

static Feed *feeds;
static int64_t feed_count, feed_capacity, *fresh_ones, fresh_count;
static int64_t owner = NOBODY; /* of the share */
static uint64_t steps = 1;     /* backward passes that came after a delivery */
static char obstacle[512];

int64_t hvd_feed_open(void)
{
    if (feed_count == feed_capacity) {
        size_t capacity = 2 * (size_t)feed_capacity + 16;
        void *more = reallocarray(feeds, capacity, sizeof *feeds);
        feeds = more ? more : feeds;
        more = more ? reallocarray(fresh_ones, capacity, sizeof *fresh_ones) : NULL;
        if (!more)
            return hvd_replica_refuse("out of memory");
        fresh_ones = more;
        feed_capacity = (int64_t)capacity;
    }
    feeds[feed_count] = (Feed){0};
    return feed_count++;
}

void hvd_feed_obstacle(const char *why)
{
    snprintf(obstacle, sizeof obstacle, "%s", why);
}

static HvdBatch cut(int64_t size, int64_t granule, int64_t rank, int64_t ranks)
{
    if (size % granule || size / granule < ranks)
        granule = 1;
    int64_t each = size / granule / ranks, spare = size / granule % ranks;
    return (HvdBatch){HVD_SLICED, size, (rank * each + MIN(rank, spare)) * granule,
                      (each + (rank < spare)) * granule};
}

static HvdBatch cut_own(int64_t size, int64_t granule)
{
    return cut(size, granule, hvd_policy.rank, hvd_policy.size);
}

/* Batches that were cut before a loss may still be on their way. */
int hvd_is_slice_size(int64_t size)
{
    int64_t full = hvd_replica.share.size, granule = hvd_replica.granule;
    for (int64_t ranks = hvd_policy.size; full && ranks <= hvd_replica.size; ranks++)
        if (size == cut(full, granule, 0, ranks).count || size == cut(full, granule, ranks - 1, ranks).count)
            return true;
    return false;
}

static bool is_even(int64_t size, int64_t granule)
{
    return cut(size, granule, 0, hvd_policy.size).count * hvd_policy.size == size;
}

static void take_share(int64_t size, int64_t granule)
{
    hvd_replica.share = cut_own(size, granule);
    hvd_policy.share = (double)hvd_replica.share.count / (double)size;
    hvd_replica.granule = granule;
}

void hvd_feeds_slice_anew(void)
{
    hvd_policy.share = 1 / (double)hvd_policy.size;
    if (hvd_replica.share.size)
        take_share(hvd_replica.share.size, hvd_replica.granule);
}

/* One loss may mix the batches of two feeds, and it has only one weight. */
static bool may_slice(int64_t feed, int64_t size, int64_t granule)
{
    int64_t current = hvd_replica.share.size;
    if (owner != NOBODY && owner != feed && feeds[owner].running && feeds[owner].fed_step + 1 >= steps)
        return size == current || (is_even(size, granule) && is_even(current, granule));
    owner = feed;
    take_share(size, granule);
    feeds[feed].running = true;
    feeds[feed].fed_step = MAX(feeds[feed].fed_step, steps - 1);
    return true;
}

int hvd_feed_plan(int64_t feed, int64_t training, int64_t granule, HvdBatch *batch)
{
    Feed *state = &feeds[feed];
    int64_t size = batch->size;
    *batch = (HvdBatch){HVD_WHOLE, size, 0, size};
    if (!state->full_size)
        state->full_size = size;
    bool is_short = size && size < state->full_size, ends_epoch = is_short && !state->was_short;
    state->was_short = is_short;
    if (!state->trains || hvd_ranks_own_data())
        return HVD_WHOLE;
    if (!training)
        hvd_feed_obstacle("batches are taken while the model is in evaluation mode, or gradients are off");
    else if (hvd_policy.partition == HVD_PARTITION_ALTERNATE)
        batch->division = HVD_ALTERNATED;
    else if (ends_epoch)
        return HVD_WHOLE;
    else if (size && size != state->full_size)
        hvd_feed_obstacle(
            "the batches differ in size; set partition = alternate in [data] to give each rank whole ones");
    else if (size && size < hvd_policy.size)
        hvd_feed_obstacle("a batch has fewer samples than there are ranks; use fewer, or set partition = "
                          "alternate in [data]");
    else if (size && may_slice(feed, size, granule))
        *batch = cut_own(size, granule);
    return (int)batch->division;
}

int hvd_feed_deliver(int64_t feed, int64_t training, const HvdBatch *batch, uint64_t digest)
{
    Feed *state = &feeds[feed];
    state->running = true;
    if (training && !state->fresh) {
        state->fresh = true;
        fresh_ones[fresh_count++] = feed;
    }
    if (batch->division != HVD_WHOLE)
        hvd_replica.data_digest = hvd_mix(hvd_replica.data_digest, digest);
    else if (state->trains && batch->size != state->full_size)
        hvd_replica.ragged_size = batch->size;
    hvd_replica.step.batch = *batch;
    hvd_replica.step.identified = false;
    return training && hvd_step_is_divided() && (state->trains || !hvd_ranks_own_data());
}

int hvd_feed_continues(int64_t feed, int64_t training, int64_t has_batch)
{
    if (!training || !feeds[feed].trains || !hvd_ranks_own_data())
        return (int)has_batch;
    if (hvd_roll_call((HvdCall){.kind = HVD_CALL_DATA, .digest = (uint64_t)has_batch}) < 0)
        return -1;
    return has_batch || !hvd_roll_agrees();
}

void hvd_feed_pause(int64_t feed, int64_t exhausted)
{
    feeds[feed].running = false;
    if (exhausted)
        feeds[feed].fed_step = 0;
    /* Where an iterator is dropped depends on the garbage collector, but a loop ends at the same point on all
     * ranks. */
    for (int64_t i = 0; exhausted && i < fresh_count; i++) {
        if (fresh_ones[i] == feed) {
            fresh_ones[i] = fresh_ones[--fresh_count];
            feeds[feed].fresh = false;
        }
    }
    if (exhausted && !hvd_replica.step.forwarded)
        hvd_replica.step.batch = (HvdBatch){0};
}

bool hvd_feeds_have_newcomer(void)
{
    for (int64_t i = 0; i < fresh_count; i++)
        if (!feeds[fresh_ones[i]].trains)
            return true;
    return false;
}

void hvd_feeds_credit(void)
{
    if (!fresh_count)
        return;
    steps++;
    for (int64_t i = 0; i < fresh_count; i++) {
        Feed *feed = &feeds[fresh_ones[i]];
        /* A loader that was opened for one batch and dropped is only being looked at, unless that happens
         * each step. */
        feed->trains |= feed->running || (feed->fed_step && feed->fed_step + 1 == steps);
        feed->fed_step = steps;
        feed->fresh = false;
    }
    fresh_count = 0;
}

/* Why most of a program with sharded tensors has run whole, or NULL if it has not. */
static const char *why_not_sharded(void)
{
    const HvdTraining *done = &hvd_training;
    const HvdSite *site = hvd_report_next_gather(done, NULL);
    if (done->work ? 2 * done->divided_work >= done->work : 2 * done->divided_passes >= done->passes)
        return NULL;
    if (site)
        snprintf(obstacle, sizeof obstacle, "%s gathers the batch, and what follows runs whole", site->line);
    return *obstacle ? obstacle : "no batch comes from a data loader, or enters a module as a tensor";
}

void hvd_feeds_advise(void)
{
    static bool advised;
    const char *why = obstacle;
    if (advised || hvd_interrupted() || hvd_replica.rank || hvd_policy.size == 1)
        return;
    if (hvd_slate() && hvd_training.passes <= 1) /* it may have resumed at its end */
        return;
    if (hvd_replica.has_shards) {
        if (!(why = why_not_sharded()))
            return;
    } else if (!hvd_training.passes)
        why = "the program has run no backward pass";
    else if (hvd_ranks_own_data() && hvd_replica.step.uniform && hvd_training.passes > 1)
        why = hvd_policy.partition == HVD_PARTITION_RESEED
                  ? "all ranks draw the same batches; a generator of the program's own has a fixed seed, and "
                    "needs HVDSHIM_RANK added"
                  : "all ranks take the same batches; with partition = off in [data], the program must "
                    "divide them by HVDSHIM_RANK";
    else if (2 * hvd_training.divided_passes >= hvd_training.passes || (hvd_training.divided_passes && !*why))
        return;
    else if (!*why)
        why = steps > 1 ? "no data loader has fed more than one backward pass"
                        : "no batch comes from a data loader; if the program draws its own at random, set "
                          "partition = reseed in [data]";
    advised = true;
    bool some = (hvd_training.divided_passes || hvd_training.divided_work) && !hvd_ranks_own_data();
    hvd_log(HVD_WARNING, "every rank does %s the work, so %s is gained: %s", some ? "most of" : "all",
            some ? "little" : "none", why);
}
