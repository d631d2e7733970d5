/* Hooks on libtorch's samplers. With plain batches their indices are divided, so a rank loads only its own
 * samples. A loader with workers asks for a batch `max_jobs` calls before the program gets it, so the batch
 * is reported that many calls later. */
#include "intercept/libtorch/sharded/sharded.h"

#include <stdlib.h>

enum { MOST_LOADER_STATES = 32, INVALID_BYTE = 0x7f };

typedef struct {
    void *sampler;
    int64_t number;
    HvdLoaderOptions *loader; /* valid only during a call of the sampler */
    bool is_opaque, drops_last, is_open;
    uint64_t used;
    size_t calls, lag; /* in this epoch */
    HvdBatchEvent *history;
    size_t history_length;
    uint64_t sliced, passes_before; /* batches in this epoch; divided passes before it */
    size_t *latest, latest_count;   /* to repeat when other ranks have more */
} LoaderState;

/* An optional<vector<size_t>> */
typedef struct {
    void *words[4];
} Indices;

typedef Indices *Next(Indices *, void *sampler, size_t size);

static LoaderState states[MOST_LOADER_STATES];

static HvdVector *list_of(Indices *indices)
{
    bool has_value = *(bool *)&indices->words[hvd_torch.flag_first ? 0 : 3];
    return has_value ? (HvdVector *)&indices->words[hvd_torch.flag_first] : NULL;
}

static uint64_t digest_of(uint64_t digest, const HvdVector *list)
{
    return hvd_digest(digest, list->begin, HVD_VECTOR_LENGTH(list, char));
}

static void check_used(LoaderState *state)
{
    static bool warned;
    if (state->sliced > 1 && state->passes_before == hvd_training.divided_passes && !warned) {
        hvd_distribute_warn(
            "the program took slices of a training loader's batches, and trained on none. If it "
            "skips batches that are not full, use drop_last instead, or set partition = "
            "alternate in [data]. If it only counts or evaluates, each rank has seen one slice; "
            "under eval() or NoGradGuard it would have seen all");
        warned = true;
    }
    state->sliced = 0;
    state->passes_before = hvd_training.divided_passes;
}

void hvd_samplers_check_used(void)
{
    for (LoaderState *state = states; state < states + MOST_LOADER_STATES; state++)
        check_used(state);
}

static void close_state(LoaderState *state)
{
    if (state->is_open)
        hvd_batches_end(state->number);
    state->is_open = false;
    check_used(state);
}

static void open_state(LoaderState *state, void *sampler)
{
    close_state(state);
    free(state->latest);
    free(state->history);
    *state = (LoaderState){.sampler = sampler, .number = hvd_ok(hvd_loader_state_open())};
    state->is_opaque = !hvd_loader_find(sampler, &state->loader);
    if (state->is_opaque)
        hvd_loader_note_not_sharded("a data loader is laid out in a way that the shim does not know");
    if (state->loader) {
        state->drops_last = state->loader->drop_last;
        state->lag = state->loader->workers ? state->loader->max_jobs : 0;
        state->loader->in_order = true; /* or the ranks would work on parts of different batches */
    }
    if (state->lag && !hvd_trainer.shards)
        hvd_loader_note_not_sharded(
            "each new data loader with workers runs its first max_jobs + 1 batches whole");
    state->history_length = state->lag + 1;
    state->history = hvd_torch_grow(NULL, state->lag, sizeof *state->history);
}

/* `is_new` is for a sampler that has handed out nothing yet, and may lie at the address of an old one. */
static LoaderState *state_of(void *sampler, bool is_new)
{
    static uint64_t uses;
    LoaderState *found = NULL, *stalest = states;
    for (LoaderState *state = states; state < states + MOST_LOADER_STATES; state++) {
        found = state->sampler == sampler ? state : found;
        stalest = state->used < stalest->used ? state : stalest;
    }
    if (!found || is_new)
        open_state(found = found ? found : stalest, sampler);
    found->used = ++uses;
    return found;
}

/* With drop_last, the loader would mistake a slice for a short last batch. So drop_last is off while it gets
 * slices, and fetch() drops the short batch instead. */
static void let_loader_drop(const LoaderState *state, bool allowed)
{
    if (state->drops_last)
        state->loader->drop_last = allowed;
}

static HvdVector *fetch(const LoaderState *state, Indices *indices, Next *next, size_t size)
{
    HvdVector *list = list_of(next(indices, state->sampler, size));
    if (!list || !state->drops_last || HVD_VECTOR_LENGTH(list, size_t) == size)
        return list;
    hvd_torch.operator_delete(list->begin);
    *indices = (Indices){0};
    return NULL;
}

/* Picks this rank's batch of the next N. If too few are left, the rank repeats one, with no weight. */
static void take_turn(const LoaderState *state, HvdBatchEvent *planned, Indices *indices, Next *next,
                      size_t size)
{
    int64_t taken = 1;
    for (Indices other; taken < hvd_policy.size && fetch(state, &other, next, size); taken++) {
        planned->digest = digest_of(planned->digest, list_of(&other));
        hvd_torch.operator_delete(list_of(taken == hvd_policy.rank ? indices : &other)->begin);
        if (taken == hvd_policy.rank)
            *indices = other;
    }
    planned->batch.count = hvd_policy.rank < taken ? planned->batch.size : 0;
}

/* Where ranks have data of their own, a rank that runs out repeats its last batch while others go on. */
static bool repeat(LoaderState *state, Indices *indices, bool training)
{
    static void *_Atomic operator_new;
    HvdVector *list = list_of(indices);
    if (!hvd_ranks_own_data())
        return false;
    if (list) {
        state->latest_count = HVD_VECTOR_LENGTH(list, size_t);
        state->latest = hvd_torch_grow(state->latest, state->latest_count, sizeof(size_t));
        memcpy(state->latest, list->begin, state->latest_count * sizeof(size_t));
    }
    if (!hvd_ok(hvd_loader_state_continues(state->number, training, list != NULL)) || list || !state->latest)
        return false;
    size_t bytes = state->latest_count * sizeof(size_t);
    char *copy =
        memcpy(((void *(*)(size_t))hvd_symbol_real(&operator_new, "_Znwm"))(bytes), state->latest, bytes);
    *(bool *)&indices->words[hvd_torch.flag_first ? 0 : 3] = true;
    *(HvdVector *)&indices->words[hvd_torch.flag_first] = (HvdVector){copy, copy + bytes, copy + bytes};
    return true;
}

static HvdBatchEvent plan(LoaderState *state, Indices *indices, Next *next, size_t size)
{
    HvdBatchEvent planned = {.loader_state = state->number, .training = hvd_is_training()};
    fetch(state, indices, next, size);
    bool repeats = repeat(state, indices, planned.training);
    HvdVector *list = list_of(indices);
    if (!list)
        return planned;
    planned.batch.size = (int64_t)HVD_VECTOR_LENGTH(list, size_t);
    planned.digest = digest_of(0, list);
    planned.batch.count = planned.batch.size;
    int64_t division =
        state->is_opaque ? HVD_WHOLE
                         : hvd_ok(hvd_loader_state_plan(state->number, planned.training, 1, &planned.batch));
    if (division == HVD_ALTERNATED) {
        take_turn(state, &planned, indices, next, size);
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

static void deliver(LoaderState *state, size_t call)
{
    HvdBatchEvent event = state->history[call % state->history_length];
    if (!event.batch.size) {
        close_state(state);
        return;
    }
    /* With workers, the program makes no call that tells it that the epoch is over. */
    event.is_last = state->lag && !state->history[(call + 1) % state->history_length].batch.size;
    if (event.training && hvd_trainer.has_optimizer && !state->is_open)
        hvd_known_make_equal(false);
    state->is_open = true;
    state->sliced += event.batch.division == HVD_SLICED;
    hvd_batch_begin(&event);
    if (event.is_last && !event.training)
        hvd_loader_state_pause(state->number, true);
}

static Indices *next_batch(Next *next, Indices *indices, void *sampler, size_t size)
{
    if (!hvd_torch_follows())
        return next(indices, sampler, size);
    UNSEEN;
    LoaderState *state = state_of(sampler, false);
    hvd_trainer.has_sampler = true;
    if (hvd_trainer.shards) {
        bool trains = list_of(next(indices, sampler, size)) && hvd_is_training();
        hvd_dispatch_watch();
        hvd_lockstep_note_batch((int64_t)size, trains);
        hvd_trainer.batches += trains;
        return indices;
    }
    size_t call = state->calls++;
    HvdBatchEvent planned = state->history[call % state->history_length] = plan(state, indices, next, size);
    let_loader_drop(state, planned.batch.division != HVD_SLICED);
    if (call >= state->lag)
        deliver(state, call - state->lag);
    else if (!planned.batch.size) /* the loader has asked for all in advance */
        state->lag = state->calls;
    return indices;
}

static void reset(void (*real)(void *, void *, void *), size_t (*position)(void *), void *sampler, void *a,
                  void *b)
{
    if (hvd_torch_follows()) {
        LoaderState *state = state_of(sampler, position(sampler) == 0);
        close_state(state);
        let_loader_drop(state, true);
        state->calls = 0;
        state->lag = state->history_length - 1;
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

/* This destructor is the only sign that a program has left its loop for good. Other samplers' are inline. */
HVD_HOOK(void, hvd_random_sampler_end, "_ZN" SAMPLERS "13RandomSamplerD1Ev", void *sampler)
{
    for (LoaderState *state = states; hvd_torch_follows() && state < states + MOST_LOADER_STATES; state++)
        if (state->sampler == sampler)
            close_state(state);
    REAL(hvd_random_sampler_end)(sampler);
}
