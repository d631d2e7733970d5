/* With plain batches: which batches are divided between the ranks, and how. Only Adasum slices them, since
 * `partition = slice` otherwise gives the program sharded tensors.
 *
 * A loader's batches stay whole until the loader has been seen to lead to a backward pass. A whole batch is
 * always right, only slower. */
#include "shim/distribute/internal.h"

#include <stdlib.h>
#include <sys/param.h>

typedef struct {
    int64_t full_size; /* of its first batch */
    bool trains, running;
    bool was_short;    /* its last batch; one short batch just ends an epoch */
    bool fresh;        /* has delivered since the last backward pass */
    uint64_t fed_step; /* the last step that it fed */
} LoaderState;

enum { NOBODY = -1 };

static LoaderState *loader_states;
static int64_t loader_state_count, loader_state_capacity, *fresh_ones, fresh_count;
static int64_t owner = NOBODY;  /* the loader state whose batches set the share */
static int64_t latest = NOBODY; /* the one that delivered last */
static HvdLoaders loaders = {.steps = 1};
const HvdLoaders *const hvd_loaders = &loaders;

int64_t hvd_loader_state_open(void)
{
    if (loader_state_count == loader_state_capacity) {
        size_t capacity = 2 * (size_t)loader_state_capacity + 16;
        void *more = reallocarray(loader_states, capacity, sizeof *loader_states);
        loader_states = more ? more : loader_states;
        more = more ? reallocarray(fresh_ones, capacity, sizeof *fresh_ones) : NULL;
        if (!more)
            return hvd_distribute_refuse("out of memory");
        fresh_ones = more;
        loader_state_capacity = (int64_t)capacity;
    }
    loader_states[loader_state_count] = (LoaderState){0};
    return loader_state_count++;
}

static HvdBatch cut(int64_t size, int64_t granule, int64_t rank)
{
    if (size % granule || size / granule < hvd_policy.size)
        granule = 1;
    int64_t first = hvd_shards_first_row(size / granule, rank) * granule;
    return (HvdBatch){HVD_SLICED, size, first,
                      hvd_shards_first_row(size / granule, rank + 1) * granule - first};
}

int hvd_is_slice_size(int64_t size)
{
    int64_t full = loaders.share.size, granule = loaders.granule;
    return full &&
           (size == cut(full, granule, 0).count || size == cut(full, granule, hvd_policy.size - 1).count);
}

static bool is_even(int64_t size, int64_t granule)
{
    return cut(size, granule, 0).count * hvd_policy.size == size;
}

/* One loss may mix the batches of two loaders, but has only one weight, so both must give the same share. */
static bool may_slice(int64_t loader_state, int64_t size, int64_t granule)
{
    int64_t current = loaders.share.size;
    if (owner != NOBODY && owner != loader_state && loader_states[owner].running &&
        loader_states[owner].fed_step + 1 >= loaders.steps)
        return size == current || (is_even(size, granule) && is_even(current, granule));
    owner = loader_state;
    loaders.share = cut(size, granule, hvd_policy.rank);
    loaders.granule = granule;
    hvd_policy_set_share((double)loaders.share.count / (double)size);
    loader_states[loader_state].running = true;
    loader_states[loader_state].fed_step = MAX(loader_states[loader_state].fed_step, loaders.steps - 1);
    return true;
}

int hvd_loader_state_plan(int64_t loader_state, int64_t training, int64_t granule, HvdBatch *batch)
{
    LoaderState *state = &loader_states[loader_state];
    int64_t size = batch->size;
    *batch = (HvdBatch){HVD_WHOLE, size, 0, size};
    if (!state->full_size)
        state->full_size = size;
    bool is_short = size && size < state->full_size, ends_epoch = is_short && !state->was_short;
    state->was_short = is_short;
    if (!state->trains || hvd_ranks_own_data())
        return HVD_WHOLE;
    if (!training)
        hvd_loader_note_not_sharded(
            "batches are taken while the model is in evaluation mode, or gradients are off");
    else if (hvd_policy.partition == HVD_PARTITION_ALTERNATE)
        batch->division = HVD_ALTERNATED;
    else if (ends_epoch)
        return HVD_WHOLE;
    else if (size && size != state->full_size)
        hvd_loader_note_not_sharded(
            "the batches differ in size; set partition = alternate in [data] to give each rank whole ones");
    else if (size && size < hvd_policy.size)
        hvd_loader_note_not_sharded(
            "a batch has fewer samples than there are ranks; use fewer, or set partition = "
            "alternate in [data]");
    else if (size && may_slice(loader_state, size, granule))
        *batch = cut(size, granule, hvd_policy.rank);
    return (int)batch->division;
}

int hvd_loader_state_deliver(int64_t loader_state, int64_t training, const HvdBatch *batch, uint64_t digest)
{
    LoaderState *state = &loader_states[loader_state];
    state->running = true;
    latest = loader_state;
    if (training && !state->fresh) {
        state->fresh = true;
        fresh_ones[fresh_count++] = loader_state;
    }
    if (batch->division != HVD_WHOLE)
        hvd_sync_expect(digest);
    else if (state->trains && batch->size != state->full_size)
        loaders.ragged_size = batch->size;
    hvd_current_set_batch(*batch);
    return training && hvd_step_is_divided() && (state->trains || !hvd_ranks_own_data());
}

int hvd_loader_state_continues(int64_t loader_state, int64_t training, int64_t has_batch)
{
    if (!training || !loader_states[loader_state].trains || !hvd_ranks_own_data())
        return (int)has_batch;
    if (hvd_sync_check((HvdSyncRecord){.kind = HVD_SYNC_DATA, .digest = (uint64_t)has_batch}) < 0)
        return -1;
    return has_batch || !hvd_sync_agrees();
}

void hvd_loader_state_pause(int64_t loader_state, int64_t exhausted)
{
    loader_states[loader_state].running = false;
    /* A repeated batch has no weight, and the batches that follow the loop must not inherit that. */
    if (loader_state == latest && !hvd_step_is_active() && !hvd_current->forwarded)
        hvd_current_set_batch((HvdBatch){0});
    /* Otherwise only an exhausted loader is forgotten. A loop ends at the same point on all ranks, but where
     * an iterator is dropped depends on the garbage collector. */
    if (!exhausted)
        return;
    loader_states[loader_state].fed_step = 0;
    loader_states[loader_state].fresh = false;
    for (int64_t i = 0; i < fresh_count; i++)
        if (fresh_ones[i] == loader_state)
            fresh_ones[i] = fresh_ones[--fresh_count];
    if (!hvd_current->forwarded)
        hvd_current_set_batch((HvdBatch){0});
}

bool hvd_loader_states_have_newcomer(void)
{
    for (int64_t i = 0; i < fresh_count; i++)
        if (!loader_states[fresh_ones[i]].trains)
            return true;
    return false;
}

void hvd_loader_states_credit(void)
{
    if (!fresh_count)
        return;
    loaders.steps++;
    for (int64_t i = 0; i < fresh_count; i++) {
        LoaderState *loader_state = &loader_states[fresh_ones[i]];
        /* A loader that was opened for one batch and then dropped does not count as training, unless that
         * happens in every step. */
        loader_state->trains |=
            loader_state->running || (loader_state->fed_step && loader_state->fed_step + 1 == loaders.steps);
        loader_state->fed_step = loaders.steps;
        loader_state->fresh = false;
    }
    fresh_count = 0;
}
