#include "shim/collective/board.h"

#include <stdatomic.h>
#include <sys/param.h>

enum {
    LINE = 64,
    LINE_PAIR = 128,     /* processors fetch neighbouring lines together */
    WHOLE_BYTES = 16384, /* a slice is reduced whole while all members' copies of it fit in this */
    INLINE_BYTES = 32,
};

/* What one member tells the others about one slice. Each mark holds the slice's number. */
typedef struct HvdNotice {
    _Alignas(LINE_PAIR) _Atomic uint64_t posted;
    HvdHeader header;
    char payload[INLINE_BYTES]; /* a few values arrive in the same line as their mark */
    _Alignas(LINE_PAIR) _Atomic uint64_t reduced;
    _Alignas(LINE_PAIR) _Atomic uint64_t published;
    HvdHeader verdict;
} Notice;

_Static_assert(offsetof(Notice, payload) + INLINE_BYTES == LINE, "a mark and its payload share a line");

static size_t slot_count(const HvdLayout *layout)
{
    return 2 * (size_t)layout->window * (size_t)layout->member_count;
}

size_t hvd_board_shared_bytes(const HvdLayout *layout)
{
    return slot_count(layout) * (sizeof(Notice) + layout->slice_bytes);
}

size_t hvd_board_private_bytes(const HvdLayout *layout)
{
    return WHOLE_BYTES / 2 + roundup((size_t)layout->member_count * sizeof(void *), LINE_PAIR);
}

void hvd_board_init(HvdBoard *board, const HvdLayout *layout, char *shared, char *private)
{
    *board = (HvdBoard){
        .layout = layout,
        .notices = (Notice *)shared,
        .slots = shared + slot_count(layout) * sizeof(Notice),
        .scratch = private,
        .sources = (const void **)(private + WHOLE_BYTES / 2),
    };
}

static size_t cell(const HvdLayout *layout, uint64_t number, int member)
{
    return (number & (2 * layout->window - 1)) * (size_t)layout->member_count + (size_t)member;
}

static Notice *notice(const HvdBoard *board, uint64_t number, int member)
{
    return &board->notices[cell(board->layout, number, member)];
}

static char *slot(const HvdBoard *board, uint64_t number, int member)
{
    return board->slots + cell(board->layout, number, member) * board->layout->slice_bytes;
}

static bool is_small(const HvdLayout *layout, const HvdSlice *slice)
{
    return (size_t)slice->shape.bytes * (size_t)layout->member_count <= WHOLE_BYTES;
}

static bool is_whole(const HvdLayout *layout, const HvdSlice *slice)
{
    return !hvd_layout_wired(layout) && is_small(layout, slice);
}

/* Two members swap slots each time round, so that each writes the lines that it read last and still holds. */
static char *whole_slot(const HvdBoard *board, uint64_t number, int member, size_t bytes)
{
    if (bytes <= INLINE_BYTES)
        return notice(board, number, member)->payload;
    bool swapped = board->layout->member_count == 2 && (number & 2 * (uint64_t)board->layout->window);
    return slot(board, number, member ^ swapped);
}

typedef struct {
    size_t first, bytes;
} Part;

/* A small slice that is bound for the wire is all the leader's, which needs it next anyway. */
static Part part_of(const HvdLayout *layout, const HvdSlice *slice, int member)
{
    uint32_t bytes = slice->shape.bytes, members = (uint32_t)layout->member_count;
    size_t length = is_small(layout, slice) ? bytes : roundup(howmany(bytes, members), LINE);
    size_t first = MIN(length * (size_t)member, bytes);
    return (Part){first, MIN(length, bytes - first)};
}

/* The slot that receives a member's sum. */
static char *home(const HvdBoard *board, uint64_t number, int member)
{
    bool last = member + 1 == board->layout->member_count;
    return slot(board, number, hvd_layout_wired(board->layout) || last ? 0 : member + 1);
}

/* A rank that is alone on its host needs no slot: the wire can work in the caller's output. */
static bool works_in_output(const HvdLayout *layout, const HvdSlice *slice)
{
    return layout->member_count == 1 && hvd_slice_direct(slice) && !slice->tentative;
}

void hvd_board_post(HvdBoard *board, uint64_t number, const HvdSlice *slice, const HvdHeader *header)
{
    const HvdLayout *layout = board->layout;
    int me = layout->member_index;
    size_t bytes = slice->shape.bytes;
    HvdCursor cursor = slice->start;
    char *mine = slot(board, number, me);
    if (is_whole(layout, slice)) {
        hvd_slice_pack(board->layout, &cursor, whole_slot(board, number, me, bytes), bytes);
    } else if (hvd_slice_direct(slice)) {
        /* Nobody else reads this member's own part. */
        Part own = part_of(layout, slice, me);
        size_t after = own.first + own.bytes;
        layout->kernels->copy(mine, hvd_slice_input(slice), own.first);
        layout->kernels->copy(mine + after, hvd_slice_input(slice) + after, bytes - after);
    } else {
        hvd_slice_pack(board->layout, &cursor, mine, bytes);
    }
    Notice *own = notice(board, number, me);
    own->header = *header;
    atomic_store_explicit(&own->posted, number, memory_order_release);
}

int hvd_board_missing(const HvdBoard *board, uint64_t number, HvdMark mark)
{
    Notice *row = notice(board, number, 0);
    for (int member = 0; member < board->layout->member_count; member++) {
        _Atomic uint64_t *seen = mark == HVD_POSTED ? &row[member].posted : &row[member].reduced;
        if (member != board->layout->member_index &&
            atomic_load_explicit(seen, memory_order_acquire) != number)
            return member;
    }
    return -1;
}

HvdStatus hvd_board_merge_headers(const HvdBoard *board, uint64_t number, HvdHeader *header)
{
    const HvdLayout *layout = board->layout;
    const Notice *row = notice(board, number, 0);
    for (int member = 0; member < layout->member_count; member++)
        if (member != layout->member_index &&
            hvd_header_merge(header, &row[member].header, layout->ids[layout->members[member]]) != HVD_OK)
            return HVD_FAILED;
    return HVD_OK;
}

static void reduce_sources(HvdBoard *board, const HvdSlice *slice, size_t bytes, char *out, char *copy)
{
    HvdReduction reduction = {out, copy, board->sources, board->layout->member_count,
                              hvd_type_count(slice->shape.type, bytes)};
    hvd_kernel_reduce(board->layout->kernels, slice->shape.type, slice->shape.op, &reduction);
}

static void reduce_whole(HvdBoard *board, uint64_t number, const HvdSlice *slice)
{
    size_t bytes = slice->shape.bytes;
    for (int member = 0; member < board->layout->member_count; member++)
        board->sources[member] = whole_slot(board, number, member, bytes);
    /* The peers have taken the lines of this member's slot by now, and its input is still at hand. */
    if (!slice->packed)
        board->sources[board->layout->member_index] = hvd_slice_input(slice);
    reduce_sources(board, slice, bytes, slice->packed ? board->scratch : hvd_slice_output(slice), NULL);
    HvdCursor cursor = slice->start;
    if (slice->packed)
        hvd_slice_unpack(board->layout, &cursor, board->scratch, bytes);
}

static void reduce_part(HvdBoard *board, uint64_t number, const HvdSlice *slice)
{
    const HvdLayout *layout = board->layout;
    int me = layout->member_index;
    Part own = part_of(layout, slice, me);
    for (int member = 0; member < layout->member_count; member++)
        board->sources[member] = slot(board, number, member) + own.first;
    char *out = home(board, number, me) + own.first, *copy = NULL;
    if (hvd_slice_direct(slice)) {
        board->sources[me] = hvd_slice_input(slice) + own.first;
        copy = hvd_layout_wired(layout) ? NULL : hvd_slice_output(slice) + own.first;
    }
    if (works_in_output(layout, slice))
        out = hvd_slice_output(slice);
    if (layout->member_count > 1)
        reduce_sources(board, slice, own.bytes, out, copy);
    else if (board->sources[me] != out)
        layout->kernels->copy(out, board->sources[me], own.bytes);
    atomic_store_explicit(&notice(board, number, me)->reduced, number, memory_order_release);
}

void hvd_board_reduce(HvdBoard *board, uint64_t number, const HvdSlice *slice)
{
    if (!is_whole(board->layout, slice))
        reduce_part(board, number, slice);
    else if (slice->start.tensor)
        reduce_whole(board, number, slice);
}

char *hvd_board_sum(const HvdBoard *board, uint64_t number, const HvdSlice *slice)
{
    return works_in_output(board->layout, slice) ? hvd_slice_output(slice) : slot(board, number, 0);
}

void hvd_board_publish(HvdBoard *board, uint64_t number, const HvdHeader *header)
{
    Notice *leader = notice(board, number, 0);
    leader->verdict = *header;
    atomic_store_explicit(&leader->published, number, memory_order_release);
}

int hvd_board_awaited(const HvdBoard *board, uint64_t number, const HvdSlice *slice, HvdHeader *header)
{
    if (!hvd_layout_wired(board->layout))
        return is_whole(board->layout, slice) ? -1 : hvd_board_missing(board, number, HVD_REDUCED);
    Notice *leader = notice(board, number, 0);
    if (atomic_load_explicit(&leader->published, memory_order_acquire) != number)
        return 0;
    *header = leader->verdict;
    return -1;
}

void hvd_board_collect(HvdBoard *board, uint64_t number, const HvdSlice *slice)
{
    const HvdLayout *layout = board->layout;
    HvdCursor cursor = slice->start;
    if (hvd_layout_wired(layout)) {
        if (!works_in_output(layout, slice))
            hvd_slice_unpack(layout, &cursor, slot(board, number, 0), slice->shape.bytes);
    } else if (!is_whole(layout, slice)) {
        for (int member = 0; member < layout->member_count; member++) {
            Part part = part_of(layout, slice, member);
            if (member == layout->member_index && hvd_slice_direct(slice))
                cursor.offset += part.bytes; /* written when it was reduced */
            else
                hvd_slice_unpack(board->layout, &cursor, home(board, number, member) + part.first,
                                 part.bytes);
        }
    }
}

void hvd_board_relay(HvdBoard *board, uint64_t number, const HvdSlice *oldest)
{
    int me = board->layout->member_index, peer = 1 - me;
    size_t bytes = oldest->shape.bytes, own = part_of(board->layout, oldest, me).first,
           other = part_of(board->layout, oldest, peer).first;
    const char *input = hvd_slice_input(oldest);
    char *output = hvd_slice_output(oldest), *theirs = slot(board, number + 1, peer) + own;
    board->sources[me] = input + bytes + own;
    board->sources[peer] = theirs;
    HvdMove moves[] = {{slot(board, number + 2, me) + other, input + 2 * bytes + other},
                       {output + other, home(board, number, peer) + other}};
    HvdReduction sum = {theirs, output + bytes + own, board->sources, 2,
                        hvd_type_count(oldest->shape.type, bytes / 2)};
    hvd_kernel_sum_and_move(board->layout->kernels, oldest->shape.type, &sum, moves);
    atomic_store_explicit(&notice(board, number + 1, me)->reduced, number + 1, memory_order_release);
    atomic_store_explicit(&notice(board, number + 2, me)->posted, number + 2, memory_order_release);
}
