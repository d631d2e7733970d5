#include "shim/collective/slice.h"

#include <sys/param.h>

enum { ALONE = HVD_TYPE_COUNT * HVD_OP_COUNT };

/* Tensors of one kind can share a slice. Large ones go alone, which saves copying them. */
static int kind_of(const HvdLayout *layout, const HvdTensor *tensor)
{
    size_t bytes = hvd_tensor_bytes(tensor);
    if (bytes >= layout->ring_bytes ||
        bytes > (layout->eager_bytes ? layout->eager_bytes : layout->slice_bytes / 4))
        return ALONE;
    return (int)(tensor->type * HVD_OP_COUNT + tensor->op);
}

HvdTensor *hvd_slice_arrange(const HvdLayout *layout, HvdTensor *first, size_t count)
{
    if (count == 1) {
        first->next_packed = NULL;
        return first;
    }
    HvdTensor *heads[ALONE + 1] = {0}, *tails[ALONE + 1] = {0};
    for (HvdTensor *tensor = first; count--; tensor = tensor->next_posted) {
        int kind = kind_of(layout, tensor);
        *(tails[kind] ? &tails[kind]->next_packed : &heads[kind]) = tensor;
        tails[kind] = tensor;
    }
    HvdTensor *list = NULL;
    for (int kind = ALONE; kind >= 0; kind--) {
        if (tails[kind]) {
            tails[kind]->next_packed = list;
            list = heads[kind];
        }
    }
    return list;
}

static void advance(HvdCursor *cursor, size_t bytes)
{
    cursor->offset += bytes;
    if (cursor->offset == hvd_tensor_bytes(cursor->tensor))
        *cursor = (HvdCursor){cursor->tensor->next_packed, 0};
}

void hvd_slice_cut(const HvdLayout *layout, HvdCursor *cursor, bool opening, HvdSlice *slice)
{
    *slice = (HvdSlice){0};
    const HvdTensor *first = cursor->tensor;
    if (!first)
        return;
    HvdCursor end = *cursor;
    size_t bytes = MIN(hvd_tensor_bytes(first) - end.offset, layout->slice_bytes);
    if (bytes <= 2 * layout->eager_bytes)
        bytes = MIN(bytes, layout->eager_bytes);
    advance(&end, bytes);
    bool packed = false;
    for (int kind = kind_of(layout, first); kind != ALONE && end.tensor; packed = true) {
        size_t more = hvd_tensor_bytes(end.tensor);
        if (kind_of(layout, end.tensor) != kind || bytes + more > layout->slice_bytes)
            break;
        bytes += more;
        end.tensor = end.tensor->next_packed;
    }

    HvdRoute route = bytes <= layout->doubling_bytes ? HVD_BY_DOUBLING : HVD_BY_HALVING;
    if (hvd_tensor_bytes(first) >= layout->ring_bytes)
        route = HVD_BY_RING;
    /* Only doubling carries the header on the wire. So a collective opens with it, empty if need be, and
     * ranks that disagree on the size still meet there. */
    if (opening && route != HVD_BY_DOUBLING && hvd_layout_wired(layout))
        return;
    *slice = (HvdSlice){
        {(uint32_t)bytes, (uint8_t)first->type, (uint8_t)first->op, (uint8_t)route}, *cursor, packed, false};
    *cursor = end;
}

void hvd_slice_pack(const HvdLayout *layout, HvdCursor *cursor, char *to, size_t bytes)
{
    for (size_t done = 0, step; done < bytes && cursor->tensor; done += step) {
        step = MIN(bytes - done, hvd_tensor_bytes(cursor->tensor) - cursor->offset);
        layout->kernels->copy(to + done, (const char *)cursor->tensor->input + cursor->offset, step);
        advance(cursor, step);
    }
}

void hvd_slice_unpack(const HvdLayout *layout, HvdCursor *cursor, const char *from, size_t bytes)
{
    for (size_t done = 0, step; done < bytes && cursor->tensor; done += step) {
        step = MIN(bytes - done, hvd_tensor_bytes(cursor->tensor) - cursor->offset);
        layout->kernels->copy((char *)cursor->tensor->output + cursor->offset, from + done, step);
        advance(cursor, step);
    }
}
