#include "shim/collective/blocks.h"
#include "shim/base/log.h"

#include <stdatomic.h>
#include <string.h>
#include <sys/param.h>

enum { ROW_BYTES = 256 * 1024, LINE = 64, FLAG_BYTES = 128 };

typedef enum { COPY_IN, SUM_ROWS, EXCHANGE, COPY_OUT, PHASE_COUNT } Phase;

typedef struct {
    size_t start;         /* of the block, in the caller's memory */
    size_t offset, bytes; /* of this round's chunk, in a row */
    int team;
} Block;

struct HvdBlocks {
    const HvdLayout *layout;
    HvdWire *wire;
    char *shared;
    int channel, size;
    size_t chunk_bytes;
    size_t *team_offsets; /* in a row, and then its end */
    const void **sources;

    HvdBlockCall call;
    size_t done, longest; /* bytes of a block */
    uint64_t round;       /* counted over all calls */
    Phase phase;
    int step; /* of the exchange; 0 before it begins */
    HvdTransfer sending, receiving;
    Block blocks[];
};

static size_t chunk_bytes(int size)
{
    return roundup(ROW_BYTES / (size_t)size + 1, LINE);
}

/* A row for each member, and then room for the other teams' sums of this team's chunks. */
static size_t bank_bytes(const HvdLayout *layout, int size)
{
    return (size_t)layout->member_count * (size_t)(size + layout->team_count) * chunk_bytes(size);
}

size_t hvd_blocks_shared_bytes(const HvdLayout *layout, int size)
{
    return (size_t)layout->member_count * FLAG_BYTES + 2 * bank_bytes(layout, size);
}

HvdBlocks *hvd_blocks_create(const HvdLayout *layout, int size, const int *hosts, char *shared, HvdWire *wire,
                             int channel)
{
    size_t ranks = (size_t)size;
    HvdBlocks *blocks =
        hvd_allocate(1, sizeof *blocks + (ranks + 1) * (sizeof(Block) + sizeof(size_t) + sizeof(void *)));
    if (!blocks)
        return NULL;
    *blocks = (HvdBlocks){layout, wire, shared, channel, size, .chunk_bytes = chunk_bytes(size)};
    blocks->team_offsets = (size_t *)(blocks->blocks + ranks);
    blocks->sources = (const void **)(blocks->team_offsets + ranks + 1);
    for (int rank = 0; rank < size; rank++) {
        int team = layout->team_count == size ? rank : 0;
        while (hosts[layout->leaders[team]] != hosts[rank])
            team++;
        blocks->blocks[rank].team = team;
    }
    return blocks;
}

static size_t block_bytes(const HvdBlocks *blocks, int rank)
{
    return (size_t)blocks->call.counts[rank] * hvd_type_size(blocks->call.type);
}

void hvd_blocks_start(HvdBlocks *blocks, const HvdBlockCall *call)
{
    blocks->call = *call;
    blocks->done = blocks->longest = 0;
    size_t start = 0;
    for (int rank = 0; rank < blocks->size; start += block_bytes(blocks, rank++)) {
        blocks->blocks[rank].start = start;
        blocks->longest = MAX(blocks->longest, block_bytes(blocks, rank));
    }
}

static void lay_out_round(HvdBlocks *blocks)
{
    size_t *offsets = blocks->team_offsets, end = 0;
    int teams = blocks->layout->team_count;
    memset(offsets, 0, (size_t)teams * sizeof *offsets);
    for (int rank = 0; rank < blocks->size; rank++) {
        Block *block = &blocks->blocks[rank];
        size_t all = block_bytes(blocks, rank);
        block->bytes = MIN(blocks->chunk_bytes, all - MIN(all, blocks->done));
        offsets[block->team] += block->bytes;
    }
    for (int team = 0; team < teams; team++)
        offsets[team] = end += offsets[team];
    offsets[teams] = end;
    /* Filling each team's part from its end leaves its offset at its start. */
    for (int rank = blocks->size - 1; rank >= 0; rank--)
        blocks->blocks[rank].offset = offsets[blocks->blocks[rank].team] -= blocks->blocks[rank].bytes;
}

static char *row(const HvdBlocks *blocks, int member)
{
    return blocks->shared + (size_t)blocks->layout->member_count * FLAG_BYTES +
           blocks->round % 2 * bank_bytes(blocks->layout, blocks->size) +
           (size_t)member * (size_t)blocks->size * blocks->chunk_bytes;
}

static char *inbox(const HvdBlocks *blocks, int team)
{
    int members = blocks->layout->member_count;
    return row(blocks, members) + (size_t)team * (size_t)members * blocks->chunk_bytes;
}

/* How many phases a member has ended. */
static _Atomic uint64_t *flag(const HvdBlocks *blocks, int member)
{
    return (_Atomic uint64_t *)(blocks->shared + (size_t)member * FLAG_BYTES);
}

/* A member that has not ended the phase that the current one depends on, or -1. */
static int missing_member(const HvdBlocks *blocks)
{
    const HvdLayout *layout = blocks->layout;
    bool wired = hvd_layout_wired(layout);
    bool depends = blocks->phase == SUM_ROWS ||
                   (wired && (blocks->phase == EXCHANGE ? !layout->member_index : blocks->phase == COPY_OUT));
    int members = !depends ? 0 : blocks->phase == COPY_OUT ? 1 : layout->member_count;
    for (int member = 0; member < members; member++)
        if (atomic_load_explicit(flag(blocks, member), memory_order_acquire) <
            blocks->round * PHASE_COUNT + blocks->phase)
            return member;
    return -1;
}

static const Block *own_block(const HvdBlocks *blocks)
{
    return &blocks->blocks[blocks->layout->members[blocks->layout->member_index]];
}

static void copy_in(HvdBlocks *blocks)
{
    lay_out_round(blocks);
    const HvdLayout *layout = blocks->layout;
    const char *input = blocks->call.input;
    const Block *own = own_block(blocks);
    if (!blocks->call.reduces && own->bytes)
        layout->kernels->copy(row(blocks, 0) + own->offset, input + blocks->done, own->bytes);
    for (const Block *block = blocks->blocks; blocks->call.reduces && block < blocks->blocks + blocks->size;
         block++)
        if (block->bytes)
            layout->kernels->copy(row(blocks, layout->member_index) + block->offset,
                                  input + block->start + blocks->done, block->bytes);
}

static void sum_sources(const HvdBlocks *blocks, void *out, int sources, size_t count)
{
    if (count && sources > 1)
        hvd_kernel_reduce(blocks->layout->kernels, blocks->call.type, HVD_SUM,
                          &(HvdReduction){out, NULL, blocks->sources, sources, count});
    else if (count && out != blocks->sources[0])
        memcpy(out, blocks->sources[0], count * hvd_type_size(blocks->call.type));
}

/* Each member sums a part of all rows into the first. */
static void sum_rows(const HvdBlocks *blocks)
{
    const HvdLayout *layout = blocks->layout;
    size_t count = hvd_type_count(blocks->call.type, blocks->team_offsets[layout->team_count]);
    size_t members = (size_t)layout->member_count, index = (size_t)layout->member_index;
    size_t first = index * count / members, at = first * hvd_type_size(blocks->call.type);
    for (int member = 0; member < layout->member_count; member++)
        blocks->sources[member] = row(blocks, member) + at;
    sum_sources(blocks, row(blocks, 0) + at, layout->member_count, (index + 1) * count / members - first);
}

static int team_at(const HvdBlocks *blocks, int distance)
{
    return (blocks->layout->team_index + distance + blocks->layout->team_count) % blocks->layout->team_count;
}

static bool begin_step(HvdBlocks *blocks)
{
    const HvdLayout *layout = blocks->layout;
    const size_t *offsets = blocks->team_offsets;
    HvdWire *wire = blocks->wire;
    int to = team_at(blocks, blocks->step), from = team_at(blocks, -blocks->step);
    int sent = blocks->call.reduces ? to : layout->team_index;
    int received = blocks->call.reduces ? layout->team_index : from;
    size_t out = offsets[sent + 1] - offsets[sent], in = offsets[received + 1] - offsets[received];
    char *landing = blocks->call.reduces ? inbox(blocks, from) : row(blocks, 0) + offsets[from];
    return (!out || wire->ops->send(wire, layout->leaders[to], blocks->channel,
                                    row(blocks, 0) + offsets[sent], out, &blocks->sending) == HVD_OK) &&
           (!in || wire->ops->receive(wire, layout->leaders[from], blocks->channel, landing, in,
                                      &blocks->receiving) == HVD_OK);
}

static HvdStatus exchange(HvdBlocks *blocks, bool *moved)
{
    HvdWire *wire = blocks->wire;
    for (;;) {
        HvdStatus status = blocks->sending ? wire->ops->test(wire, &blocks->sending) : HVD_OK;
        if (status == HVD_OK && blocks->receiving)
            status = wire->ops->test(wire, &blocks->receiving);
        if (status != HVD_OK)
            return status;
        *moved = true;
        if (!(blocks->step = (blocks->step + 1) % blocks->layout->team_count))
            return HVD_OK;
        if (!begin_step(blocks))
            return HVD_FAILED;
    }
}

static void sum_own_chunk(const HvdBlocks *blocks)
{
    const HvdLayout *layout = blocks->layout;
    const Block *own = own_block(blocks);
    bool wired = hvd_layout_wired(layout);
    int sources = wired ? layout->team_count : layout->member_count;
    for (int i = 0; i < sources; i++)
        blocks->sources[i] = wired && i != own->team
                                 ? inbox(blocks, i) + own->offset - blocks->team_offsets[own->team]
                                 : row(blocks, wired ? 0 : i) + own->offset;
    if (own->bytes)
        sum_sources(blocks, (char *)blocks->call.output + blocks->done, sources,
                    hvd_type_count(blocks->call.type, own->bytes));
}

static void copy_out(const HvdBlocks *blocks)
{
    for (const Block *block = blocks->blocks; block < blocks->blocks + blocks->size; block++)
        if (block->bytes)
            blocks->layout->kernels->copy((char *)blocks->call.output + block->start + blocks->done,
                                          row(blocks, 0) + block->offset, block->bytes);
}

static HvdStatus run_phase(HvdBlocks *blocks, bool *moved)
{
    bool wired = hvd_layout_wired(blocks->layout);
    if (missing_member(blocks) >= 0)
        return HVD_PENDING;
    if (blocks->phase == COPY_IN)
        copy_in(blocks);
    else if (blocks->phase == SUM_ROWS && wired && blocks->call.reduces)
        sum_rows(blocks);
    else if (blocks->phase == EXCHANGE && wired && !blocks->layout->member_index)
        return exchange(blocks, moved);
    else if (blocks->phase == COPY_OUT)
        (blocks->call.reduces ? sum_own_chunk : copy_out)(blocks);
    return HVD_OK;
}

HvdStatus hvd_blocks_progress(HvdBlocks *blocks, bool *moved)
{
    while (blocks->done < blocks->longest) {
        HvdStatus status = run_phase(blocks, moved);
        if (status != HVD_OK)
            return status;
        *moved = true;
        atomic_store_explicit(flag(blocks, blocks->layout->member_index),
                              blocks->round * PHASE_COUNT + blocks->phase + 1, memory_order_release);
        if (!(blocks->phase = (blocks->phase + 1) % PHASE_COUNT)) {
            blocks->round++;
            blocks->done += blocks->chunk_bytes;
        }
    }
    return HVD_OK;
}

int hvd_blocks_awaited(const HvdBlocks *blocks)
{
    int member = missing_member(blocks);
    if (member >= 0)
        return blocks->layout->members[member];
    if (!blocks->step)
        return -1;
    return blocks->layout->leaders[team_at(blocks, blocks->sending ? blocks->step : -blocks->step)];
}
