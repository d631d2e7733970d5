#include "shim/collective/shm/two_ranks.h"

#include <stdatomic.h>
#include <sys/param.h>

enum { PIECE = HVD_PAIR_PIECE_BYTES, SLOTS = 4, LINE = 64, LINE_PAIR = 128, INLINE_BYTES = 32 };

typedef struct {
    HvdHeader header;
    char few[INLINE_BYTES]; /* a tiny tensor, in the same cache line as the header */
    uint8_t skew;           /* the offset of the writer's input within a cache line */
    _Alignas(LINE_PAIR) char room[LINE_PAIR + PIECE];
} Slot;

typedef struct {
    struct {
        _Alignas(2 * LINE_PAIR) _Atomic uint64_t posted;
    } flags[2];
    struct {
        _Alignas(1024) Slot slot;
    } slots[SLOTS];
} Shared;

_Static_assert(sizeof(Shared) <= HVD_PAIR_SHARED_BYTES, "the slots fit");

static _Atomic uint64_t *flag_of(const HvdPair *pair, int writer)
{
    return &((Shared *)pair->shared)->flags[writer].posted;
}

static Slot *slot_of(const HvdPair *pair, uint64_t number, int writer)
{
    return &((Shared *)pair->shared)->slots[number % SLOTS ^ 2 * (uint64_t)writer].slot;
}

/* Where a slot holds the tensor's bytes from `at` on. Vectors that straddle cache lines cost 10%, so from the
 * third piece on, data is aligned like the first rank's input. That moves data to lower addresses only, so a
 * refill cannot overwrite bytes that have not been read. */
static char *data_of(const HvdPair *pair, Slot *slot, size_t at)
{
    if (pair->bytes <= INLINE_BYTES)
        return slot->few;
    return slot->room + (at < 2 * (size_t)PIECE ? LINE_PAIR : pair->skew);
}

static void publish(HvdPair *pair)
{
    atomic_store_explicit(flag_of(pair, pair->index), ++pair->posted, memory_order_release);
}

static void post(HvdPair *pair, size_t at)
{
    Slot *slot = slot_of(pair, pair->posted + 1, pair->index);
    size_t bytes = MIN(pair->bytes - at, PIECE);
    pair->kernels->copy(data_of(pair, slot, at), (const char *)pair->tensor->input + at, bytes);
    if (!at) {
        slot->header = *pair->header;
        slot->skew = pair->skew;
    }
    publish(pair);
}

void hvd_pair_start(HvdPair *pair, const HvdTensor *tensor, size_t bytes, HvdHeader *header)
{
    pair->tensor = tensor;
    pair->header = header;
    pair->bytes = bytes;
    pair->done = 0;
    pair->skew = (uintptr_t)tensor->input % LINE;
    post(pair, 0);
    if (bytes > PIECE)
        post(pair, PIECE);
}

bool hvd_pair_awaits_peer(const HvdPair *pair)
{
    return atomic_load_explicit(flag_of(pair, !pair->index), memory_order_acquire) <= pair->reduced;
}

static void reduce_and_post(HvdPair *pair, Slot *slot)
{
    const HvdTensor *tensor = pair->tensor;
    const char *input = tensor->input;
    size_t bytes = MIN(pair->bytes - pair->done, PIECE), next = pair->done + 2 * (size_t)PIECE;
    const void *sources[2];
    sources[pair->index] = input + pair->done;
    sources[!pair->index] = data_of(pair, slot, pair->done);
    char *out = (char *)tensor->output + pair->done;
    size_t count = hvd_type_count(tensor->type, bytes);
    HvdReduction reduction = {out, NULL, sources, 2, count, pair->header->rounding};
    if (next + PIECE <= pair->bytes && hvd_kernel_moves_while_summing(tensor->type, tensor->op)) {
        hvd_kernel_sum_and_refill(pair->kernels, tensor->type, &reduction,
                                  (HvdMove){data_of(pair, slot, next), input + next});
        publish(pair);
    } else {
        hvd_kernel_reduce(pair->kernels, tensor->type, tensor->op, &reduction);
        if (next < pair->bytes)
            post(pair, next);
    }
    pair->done += bytes;
}

HvdStatus hvd_pair_progress(HvdPair *pair, bool *moved)
{
    while (!hvd_pair_awaits_peer(pair)) {
        Slot *slot = slot_of(pair, ++pair->reduced, !pair->index);
        if (!pair->done && hvd_header_merge(pair->header, &slot->header, pair->peer_id) != HVD_OK)
            return HVD_FAILED;
        if (!pair->done && pair->index)
            pair->skew = slot->skew;
        reduce_and_post(pair, slot);
        *moved = true;
        if (pair->done == pair->bytes)
            return HVD_OK;
    }
    return HVD_PENDING;
}
