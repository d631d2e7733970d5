/* Checks that the numbers and replicated tensors which are combined with a rank's rows are the same on all
 * ranks. Otherwise the result is a mixture that no single process would give. The adapter notes each
 * operation's other operands, and the next consistency check compares them.
 *
 * Work that every rank repeats may round differently on each. A floating tensor therefore gets no digest, but
 * a sketch: a number that moves with the tensor's direction and norm, scaled so that rounding moves it by
 * less than 1. */
#include "shim/distribute/internal.h"

#include <inttypes.h>
#include <sys/param.h>

enum { LANES = 8, BLOCK = 64, MOST_ENTRIES = 512 };

HvdOperands hvd_operands;

/* The totals after each note since the last comparison. They serve only to name a line. */
static HvdOperands entries[MOST_ENTRIES];
static int64_t sites[MOST_ENTRIES];
static size_t entry_count;
static bool is_held, has_exchanged;

typedef union {
    double real;
    int64_t bits;
} Double;

static double weight_at(size_t at)
{
    return (double)(int64_t)hvd_mix(0, at) / 0x1p63;
}

/* Huge values count as 1: masks hold infinities or the type's lowest value, which would drown all else. */
#define ADD_BLOCK(name, Real)                                                               \
    static void name(const Real *values, const Real *weights, double *sum, double *squares) \
    {                                                                                       \
        Real sums[LANES] = {0}, norms[LANES] = {0}, tame[BLOCK];                            \
        for (size_t i = 0; i < BLOCK; i++)                                                  \
            tame[i] = values[i] * values[i] < (Real)1e30 ? values[i] : 1;                   \
        for (size_t at = 0; at < BLOCK; at += LANES) {                                      \
            _Pragma("GCC unroll 8") for (size_t i = 0; i < LANES; i++)                      \
            {                                                                               \
                sums[i] += tame[at + i] * weights[at + i];                                  \
                norms[i] += tame[at + i] * tame[at + i];                                    \
            }                                                                               \
        }                                                                                   \
        for (size_t i = 0; i < LANES; i++) {                                                \
            *sum += sums[i];                                                                \
            *squares += norms[i];                                                           \
        }                                                                                   \
    }

ADD_BLOCK(add_floats, float)
ADD_BLOCK(add_doubles, double)

static double sketch(const HvdArray *array, size_t most, double floor)
{
    static float narrow[BLOCK];
    static double wide[BLOCK];
    for (size_t i = wide[0] ? BLOCK : 0; i < BLOCK; i++)
        narrow[i] = (float)(wide[i] = weight_at(i));
    size_t item = hvd_type_size(hvd_array_type(array)), count = (size_t)array->count;
    size_t step = count > most ? count / (most / BLOCK + 3) : BLOCK; /* unlikely to match a row's length */
    double total = 0, squares = 0;
    for (size_t at = 0; at < count; at += MAX(step, BLOCK)) {
        const void *block = (const char *)array->data + at * item;
        double last[BLOCK], sum = 0;
        if (count - at < BLOCK)
            block = memcpy(memset(last, 0, sizeof last), block, (count - at) * item);
        if (array->type == HVD_F32)
            add_floats(block, narrow, &sum, &squares);
        else
            add_doubles(block, wide, &sum, &squares);
        total += sum * weight_at(BLOCK + at);
    }
    /* A double's bits approximate its logarithm, and halving them its root. That needs no libm. */
    const int64_t bits = (Double){squares + floor * floor * (double)MAX(MIN(count, most), 1)}.bits,
                  one = (Double){1}.bits;
    return total / (Double){.bits = bits / 2 + one / 2}.real + (double)(bits - one) / 0x1p52;
}

void hvd_operands_note(int64_t site)
{
    if (entry_count == MOST_ENTRIES)
        return;
    sites[entry_count] = site;
    entries[entry_count++] = hvd_operands;
}

void hvd_operands_note_array(void *data, int64_t count, int64_t type, int64_t most, double tolerance,
                             double floor, int64_t site)
{
    const HvdArray array = {data, count, type};
    if (type == HVD_F32 || type == HVD_F64) {
        hvd_operands.sketch += sketch(&array, (size_t)most, floor) / tolerance;
        hvd_operands.sketches++;
    } else {
        size_t most_bytes = (size_t)most * hvd_type_size(hvd_array_type(&array));
        hvd_operands.contents =
            hvd_digest_sample(hvd_operands.contents, data, hvd_array_bytes(&array), most_bytes);
    }
    hvd_operands_note(site);
}

void hvd_operands_hold(void)
{
    is_held = true;
}

int hvd_operands_release(void)
{
    bool compares = has_exchanged;
    is_held = has_exchanged = false;
    return compares ? hvd_distribute_agree(0) : 0;
}

static bool are_alike(const HvdOperands *a, const HvdOperands *b)
{
    return a->digest == b->digest && a->contents == b->contents && a->sketches == b->sketches &&
           __builtin_fabs(a->sketch - b->sketch) <= (double)a->sketches;
}

static int report(int rank)
{
    static HvdOperands theirs[MOST_ENTRIES];
    if (hvd_connection->rank == rank)
        memcpy(theirs, entries, entry_count * sizeof *entries);
    hvd_distribute_allreduce(theirs, sizeof theirs, HVD_U8, HVD_SUM);
    size_t at = 0;
    while (at < entry_count && are_alike(&entries[at], &theirs[at]))
        at++;
    return hvd_distribute_fail(
        "ranks 0 and %d compute with different values at or before %s, after %" PRIu64
        " backward passes, so their parts do not make up one result. A number, a tensor or the order of "
        "operations there differs between them. The cause may be the process id, the host, a generator "
        "without a fixed seed, memory from torch.empty (use torch.zeros), the order of a set of objects, or "
        "a clock that was read before the framework was imported",
        rank, hvd_site(at < entry_count ? sites[at] : hvd_site_current())->line, hvd_training.passes);
}

int hvd_operands_compare(void)
{
    const HvdSyncRecord *calls = hvd_sync->calls;
    /* Operands that have reached no collective have no effect. A backward pass is never replayed. */
    if (calls->kind == HVD_SYNC_EXIT)
        return 0;
    has_exchanged = is_held && calls->kind != HVD_SYNC_BACKWARD && calls->kind != HVD_SYNC_GRADIENTS;
    if (has_exchanged)
        return 0;
    HVD_EACH_CALL (call)
        if (!are_alike(&calls->operands, &call->operands))
            return report((int)(call - calls));
    hvd_operands = (HvdOperands){0};
    entry_count = 0;
    return 0;
}
