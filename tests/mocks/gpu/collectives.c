#include "tests/mocks/gpu/communicator.h"

#include <math.h>
#include <string.h>

size_t size_of(ncclDataType_t type)
{
    static const size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return sizes[type];
}

/* Its own conversions, so that the kernels' have something to differ from. */
static double decode(uint16_t bits, int fraction_bits)
{
    int top = (1 << (15 - fraction_bits)) - 1, exponent = (bits & 0x7fff) >> fraction_bits;
    int fraction = bits & ((1 << fraction_bits) - 1), shift = top / 2 + fraction_bits;
    double size = exponent == top ? (fraction ? NAN : INFINITY)
                  : exponent      ? ldexp(fraction + (1 << fraction_bits), exponent - shift)
                                  : ldexp(fraction, 1 - shift);
    return bits & 0x8000 ? -size : size;
}

static uint16_t encode(double value, int fraction_bits)
{
    int top = (1 << (15 - fraction_bits)) - 1, sign = signbit(value) ? 0x8000 : 0;
    if (!isfinite(value))
        return (uint16_t)(sign | top << fraction_bits | isnan(value));
    int exponent = (int)fmax(value ? ilogb(value) + top / 2 : 0, 1);
    double bits =
        rint(ldexp(fabs(value), top / 2 + fraction_bits - exponent)) + ((exponent - 1) << fraction_bits);
    return (uint16_t)(sign | (int)fmin(bits, top << fraction_bits));
}

#define PLAIN_TYPES(X)      \
    X(ncclInt8, int8_t)     \
    X(ncclUint8, uint8_t)   \
    X(ncclInt32, int32_t)   \
    X(ncclUint32, uint32_t) \
    X(ncclInt64, int64_t) X(ncclUint64, uint64_t) X(ncclFloat32, float) X(ncclFloat64, double)

/* A long double holds every 64-bit integer. */
static long double get(const char *array, size_t index, ncclDataType_t type)
{
#define GET(name, Type) \
    if (type == name)   \
        return ((const Type *)array)[index];
    PLAIN_TYPES(GET)
    return decode(((const uint16_t *)array)[index], type == ncclFloat16 ? 10 : 7);
}

static void put(char *array, size_t index, ncclDataType_t type, long double value)
{
#define PUT(name, Type) \
    if (type == name)   \
        ((Type *)array)[index] = (Type)value;
    PLAIN_TYPES(PUT)
    if (type == ncclFloat16 || type == ncclBfloat16)
        ((uint16_t *)array)[index] = encode((double)value, type == ncclFloat16 ? 10 : 7);
}

static long double combine(ncclRedOp_t op, long double a, long double b)
{
    return op == ncclProd ? a * b : op == ncclMax ? fmaxl(a, b) : op == ncclMin ? fminl(a, b) : a + b;
}

/* A partial sum travels from rank to rank in the call's type. */
static long double after_a_hop(long double value, ncclDataType_t type)
{
    int fraction_bits = type == ncclFloat16 ? 10 : 7;
    return type == ncclFloat16 || type == ncclBfloat16
               ? decode(encode((double)value, fraction_bits), fraction_bits)
               : value;
}

static void reduce(const Collective *call, char *output, size_t count)
{
    const struct ncclComm *comm = call->comm;
    const RankState *ranks = comm->shared->ranks;
    if (call->root >= 0) {
        memcpy(output, ranks[call->root].chunk, count * size_of(call->type));
        return;
    }
    for (size_t i = 0; i < count; i++) {
        long double total = get(ranks->chunk, i, call->type);
        for (int rank = 1; rank < comm->size; rank++)
            total = combine(call->op, after_a_hop(total, call->type), get(ranks[rank].chunk, i, call->type));
        total = call->op == ncclAvg  ? total / comm->size
                : call->op > ncclAvg ? total * comm->multiplier
                                     : total;
        put(output, i, call->type, total);
    }
}

static bool is_like(const Collective *a, const Collective *b)
{
    return a->count == b->count && a->type == b->type && a->op == b->op && a->root == b->root;
}

/* Calls that do not match never end, which is the best that NCCL does with them. */
bool run_collective(void *state)
{
    Collective *call = state;
    const struct ncclComm *comm = call->comm;
    RankState *ranks = comm->shared->ranks, *mine = &ranks[comm->rank];
    size_t size = size_of(call->type);
    while (call->done < call->count && !comm->ended) {
        size_t left = call->count - call->done, count = left < CHUNK_BYTES / size ? left : CHUNK_BYTES / size;
        if (!call->has_posted) {
            for (int rank = 0; rank < comm->size; rank++)
                if (ranks[rank].read < mine->posted)
                    return false;
            if (call->root < 0 || call->root == comm->rank)
                memcpy(mine->chunk, mock_reach(call->input + call->done * size, count * size), count * size);
            mine->call = *call;
            mine->posted++;
            call->has_posted = true;
        }
        for (int rank = 0; rank < comm->size; rank++)
            if (ranks[rank].posted < mine->posted || !is_like(&ranks[rank].call, call))
                return false;
        reduce(call, mock_reach(call->output + call->done * size, count * size), count);
        mine->read++;
        call->done += count;
        call->has_posted = false;
    }
    return true;
}

static bool is_of(Work *work, const void *state, const void *comm)
{
    return work == run_collective && ((const Collective *)state)->comm == comm;
}

void serve_peers(ncclComm_t comm)
{
    const RankState *ranks = comm->shared->ranks;
    for (int rank = 0; !comm->ended && rank < comm->size; rank++) {
        /* A step at a time, so that it goes no further than it must. */
        for (CUstream *stream = comm->streams; *stream; stream++)
            while (ranks[rank].posted > ranks[comm->rank].read && mock_step(*stream, is_of, comm))
                continue;
    }
}
