#include "shim/collective/lane.h"
#include "shim/base/log.h"

#include <string.h>
#include <sys/mman.h>

enum { RELAY_BYTES = 1 << 20, LONG_BYTES = 1 << 16 };

static unsigned exchange_count(const HvdLayout *layout)
{
    return hvd_layout_wired(layout) && layout->member_index == 0 ? layout->window : 0;
}

static size_t own_board_bytes(const HvdLayout *layout)
{
    return layout->member_count == 1 ? hvd_board_shared_bytes(layout) : 0;
}

static size_t private_bytes(const HvdLayout *layout)
{
    return own_board_bytes(layout) + hvd_board_private_bytes(layout) +
           exchange_count(layout) * (hvd_exchange_footprint(layout) + sizeof(HvdExchange));
}

size_t hvd_lane_footprint(const HvdLayout *layout)
{
    return private_bytes(layout) +
           (hvd_board_shared_bytes(layout) - own_board_bytes(layout)) / (size_t)layout->member_count;
}

HvdStatus hvd_lane_init(HvdLane *lane, const HvdLayout *layout, char *shared, HvdWire *wire,
                        int first_channel)
{
    /* Mapped rather than allocated, so that it is aligned, and is zero without being touched. */
    char *memory =
        mmap(NULL, private_bytes(layout), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
        hvd_log(HVD_FATAL, "out of memory (%zu bytes of buffers wanted)", private_bytes(layout));
        return HVD_FAILED;
    }
    *lane = (HvdLane){.layout = layout, .memory = memory};
    char *rest = memory + own_board_bytes(layout);
    hvd_board_init(&lane->board, layout, shared ? shared : memory, rest);
    rest += hvd_board_private_bytes(layout);
    size_t count = exchange_count(layout), each = hvd_exchange_footprint(layout);
    lane->exchanges = count ? (HvdExchange *)(rest + count * each) : NULL;
    for (size_t i = 0; i < count; i++)
        hvd_exchange_init(&lane->exchanges[i], layout, wire, first_channel + (int)i, rest + i * each);
    return HVD_OK;
}

void hvd_lane_destroy(HvdLane *lane)
{
    if (lane->memory)
        munmap(lane->memory, private_bytes(lane->layout));
    lane->memory = NULL;
}

void hvd_lane_use_pair(HvdLane *lane, char *shared)
{
    const HvdLayout *layout = lane->layout;
    lane->pair = (HvdPair){.kernels = layout->kernels,
                           .shared = shared,
                           .index = layout->member_index,
                           .peer_id = layout->ids[layout->members[!layout->member_index]]};
}

static size_t seat(const HvdLane *lane, uint64_t number)
{
    return number & (lane->layout->window - 1);
}

/* One small tensor, on a rank that is alone on its host, has nothing to do on the board. The peers cannot
 * tell that it was skipped. */
static bool goes_straight(const HvdLayout *layout, const HvdTensor *tensor)
{
    size_t bytes = hvd_tensor_bytes(tensor);
    return layout->member_count == 1 && !tensor->next_packed && bytes <= HVD_DOUBLING_BYTES &&
           bytes < layout->ring_bytes;
}

static void launch_straight(HvdLane *lane, const HvdTensor *tensor)
{
    HvdShape shape = {(uint32_t)hvd_tensor_bytes(tensor), (uint8_t)tensor->type, (uint8_t)tensor->op,
                      HVD_BY_DOUBLING};
    if (tensor->output != tensor->input)
        memcpy(tensor->output, tensor->input, shape.bytes);
    lane->posted = lane->reduced = lane->launched = lane->opener;
    lane->flights[seat(lane, lane->opener)].exchanging = true;
    lane->straight = &lane->exchanges[seat(lane, lane->opener)];
    hvd_exchange_start(lane->straight, shape, tensor->output, &lane->header);
}

void hvd_lane_start(HvdLane *lane, HvdTensor *tensors, const HvdHeader *header, const HvdOpening *guess)
{
    lane->opener = lane->posted + 1;
    lane->cursor = (HvdCursor){tensors, 0};
    lane->header = *header;
    lane->guess = guess;
    if (!tensors)
        return;
    if (!guess && goes_straight(lane->layout, tensors))
        launch_straight(lane, tensors);
    if (!lane->pair.shared)
        return;
    /* A larger tensor sends its header that way too, so that ranks that disagree on the size still meet. */
    size_t bytes = hvd_tensor_bytes(tensors);
    hvd_pair_start(&lane->pair, tensors, bytes <= HVD_PAIR_MOST_BYTES ? bytes : 0, &lane->header);
    lane->is_pairing = true;
}

HvdOpening hvd_lane_opening(const HvdLayout *layout, HvdTensor *tensors)
{
    HvdOpening opening = {0};
    HvdCursor cursor = {tensors, 0};
    for (; cursor.tensor && opening.count < HVD_OPENING_SLICES; opening.count++) {
        HvdSlice slice;
        hvd_slice_cut(layout, &cursor, opening.count == 0, &slice);
        opening.shapes[opening.count] = slice.shape;
    }
    return opening;
}

static bool has_more(const HvdLane *lane)
{
    uint64_t begun = lane->posted + 1 - lane->opener;
    return lane->cursor.tensor || begun < (lane->guess ? lane->guess->count : 1);
}

static bool try_post(HvdLane *lane)
{
    uint64_t number = lane->posted + 1, index = number - lane->opener;
    if (number > lane->collected + lane->layout->window || !has_more(lane))
        return false;
    bool tentative = lane->guess && lane->collected < lane->opener;
    if (tentative && index >= lane->guess->count)
        return false;
    HvdFlight *flight = &lane->flights[seat(lane, number)];
    if (lane->guess && !lane->cursor.tensor)
        flight->slice = (HvdSlice){.shape = lane->guess->shapes[index]};
    else
        hvd_slice_cut(lane->layout, &lane->cursor, index == 0, &flight->slice);
    flight->slice.tentative = tentative;
    flight->header = lane->header;
    hvd_board_post(&lane->board, number, &flight->slice, &flight->header);
    lane->posted = number;
    return true;
}

/* Takes in what is known of the other ranks' headers, before anything of this slice is written out. */
static void heed(HvdLane *lane, uint64_t number, HvdFlight *flight)
{
    if (number == lane->opener)
        lane->header = flight->header;
    if (lane->header.veto)
        flight->slice.start.tensor = lane->cursor.tensor = NULL;
}

static HvdStatus try_reduce(HvdLane *lane, bool *moved)
{
    uint64_t number = lane->reduced + 1;
    if (number > lane->posted || hvd_board_missing(&lane->board, number, HVD_POSTED) >= 0)
        return HVD_OK;
    HvdFlight *flight = &lane->flights[seat(lane, number)];
    if (number == lane->opener && hvd_board_merge_headers(&lane->board, number, &flight->header) != HVD_OK)
        return HVD_FAILED;
    heed(lane, number, flight);
    hvd_board_reduce(&lane->board, number, &flight->slice);
    lane->reduced = number;
    *moved = true;
    return HVD_OK;
}

static HvdStatus report_broken(const HvdLane *lane, const HvdExchange *exchange)
{
    hvd_log(exchange->wire->is_expected_to_fail ? HVD_DEBUG : HVD_FATAL,
            "a transfer with rank %d failed; it has died, or the network has",
            lane->layout->ids[hvd_exchange_awaited(exchange)]);
    return HVD_FAILED;
}

/* A long message waits until the last has left. With two in a socket, TCP's pacing can halve the rate. */
static bool may_launch(const HvdLane *lane, uint64_t number)
{
    const HvdExchange *last = &lane->exchanges[seat(lane, number - 1)];
    bool is_behind =
        last->sending && last->shape.route == HVD_BY_DOUBLING && lane->layout->doubling_bytes >= LONG_BYTES;
    return number <= lane->reduced && !is_behind && hvd_board_missing(&lane->board, number, HVD_REDUCED) < 0;
}

static HvdStatus try_exchange(HvdLane *lane, bool *moved)
{
    uint64_t next = lane->launched + 1;
    if (may_launch(lane, next)) {
        HvdFlight *flight = &lane->flights[seat(lane, next)];
        hvd_exchange_start(&lane->exchanges[seat(lane, next)], flight->slice.shape,
                           hvd_board_sum(&lane->board, next, &flight->slice),
                           next == lane->opener ? &flight->header : NULL);
        flight->exchanging = *moved = true;
        lane->launched = next;
    }
    for (uint64_t number = lane->collected + 1; number <= lane->launched; number++) {
        HvdFlight *flight = &lane->flights[seat(lane, number)];
        HvdExchange *exchange = &lane->exchanges[seat(lane, number)];
        HvdStatus status = flight->exchanging ? hvd_exchange_progress(exchange, moved) : HVD_PENDING;
        if (status == HVD_FAILED)
            return status;
        if (status == HVD_OK) {
            flight->exchanging = false;
            hvd_board_publish(&lane->board, number, &flight->header);
        } else if (exchange->broken && number == lane->collected + 1) {
            return report_broken(lane, exchange);
        }
    }
    return HVD_OK;
}

static bool try_collect(HvdLane *lane)
{
    uint64_t number = lane->collected + 1;
    HvdFlight *flight = &lane->flights[seat(lane, number)];
    if (number > lane->reduced ||
        hvd_board_awaited(&lane->board, number, &flight->slice, &flight->header) >= 0)
        return false;
    heed(lane, number, flight);
    hvd_board_collect(&lane->board, number, &flight->slice);
    lane->collected = number;
    return true;
}

/* Whether two ranks are in the middle of a long sum, with both slices in flight and the next all full. */
static bool can_relay(const HvdLane *lane)
{
    const HvdTensor *tensor = lane->cursor.tensor;
    size_t slice = lane->layout->slice_bytes;
    return tensor && lane->cursor.offset >= 3 * slice &&
           lane->cursor.offset + slice <= hvd_tensor_bytes(tensor) &&
           hvd_tensor_bytes(tensor) >= RELAY_BYTES && hvd_layout_is_pair(lane->layout) &&
           hvd_kernel_moves_while_summing(tensor->type, tensor->op);
}

/* Brings the lane to where one slice awaits each stage, and keeps it there. The peer can always get as far
 * as this waits for, whether or not it relays too. */
static HvdStatus relay(HvdLane *lane, bool *moved)
{
    uint64_t oldest = lane->collected + 1;
    if (lane->posted <= oldest) {
        *moved |= try_post(lane);
    } else if (lane->reduced < oldest) {
        return try_reduce(lane, moved) == HVD_OK ? HVD_PENDING : HVD_FAILED;
    } else if (lane->reduced > oldest) {
        *moved |= try_collect(lane);
    } else if (hvd_board_missing(&lane->board, oldest, HVD_REDUCED) < 0 &&
               hvd_board_missing(&lane->board, oldest + 1, HVD_POSTED) < 0) {
        hvd_board_relay(&lane->board, oldest, &lane->flights[seat(lane, oldest)].slice);
        hvd_slice_cut(lane->layout, &lane->cursor, false, &lane->flights[seat(lane, oldest + 2)].slice);
        lane->collected++;
        lane->reduced++;
        lane->posted++;
        *moved = true;
    }
    return HVD_PENDING;
}

__attribute__((noinline)) static HvdStatus advance_slices(HvdLane *lane, bool *moved)
{
    if (can_relay(lane))
        return relay(lane, moved);
    *moved |= try_post(lane);
    if (try_reduce(lane, moved) != HVD_OK || (lane->exchanges && try_exchange(lane, moved) != HVD_OK))
        return HVD_FAILED;
    *moved |= try_collect(lane);
    return lane->collected == lane->posted && !has_more(lane) ? HVD_OK : HVD_PENDING;
}

static HvdStatus advance_straight(HvdLane *lane, bool *moved)
{
    HvdStatus status = hvd_exchange_progress(lane->straight, moved);
    if (status == HVD_PENDING && lane->straight->broken)
        return report_broken(lane, lane->straight);
    if (status == HVD_OK) {
        lane->collected = lane->opener;
        lane->straight = NULL;
    }
    return status;
}

HvdStatus hvd_lane_progress(HvdLane *lane, bool *moved)
{
    if (lane->straight)
        return advance_straight(lane, moved);
    if (!lane->is_pairing)
        return advance_slices(lane, moved);
    HvdStatus status = hvd_pair_progress(&lane->pair, moved);
    lane->is_pairing = status != HVD_OK;
    return status == HVD_OK && !lane->pair.bytes ? HVD_PENDING : status;
}

int hvd_lane_awaited(const HvdLane *lane)
{
    if (lane->is_pairing)
        return hvd_pair_awaits_peer(&lane->pair) ? lane->layout->members[!lane->pair.index] : -1;
    uint64_t number = lane->collected + 1;
    const HvdFlight *flight = &lane->flights[seat(lane, number)];
    HvdHeader unused;
    int member = -1;
    if (number > lane->reduced)
        member = hvd_board_missing(&lane->board, number, HVD_POSTED);
    else if (!lane->exchanges)
        member = hvd_board_awaited(&lane->board, number, &flight->slice, &unused);
    else if (number > lane->launched)
        member = hvd_board_missing(&lane->board, number, HVD_REDUCED);
    else if (flight->exchanging)
        return hvd_exchange_awaited(&lane->exchanges[seat(lane, number)]);
    if (member < 0 && lane->reduced < lane->posted)
        member = hvd_board_missing(&lane->board, lane->reduced + 1, HVD_POSTED);
    return member < 0 ? -1 : lane->layout->members[member];
}
