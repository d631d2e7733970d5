/* A collective moves as a stream of slices: pieces of one large tensor, or small tensors packed together.
 *
 * The order in which an element is summed must not depend on what its tensor was batched with. In shared
 * memory and in the butterfly that order is the same for every position. In the ring it is not, so a ring
 * slice holds one tensor only, cut at fixed offsets. */
#pragma once

#include "shim/collective/layout.h"
#include "shim/collective/tensor.h"

typedef enum { HVD_BY_DOUBLING, HVD_BY_HALVING, HVD_BY_RING } HvdRoute;

/* All that a rank must know to take part in a slice. */
typedef struct {
    uint32_t bytes;
    uint8_t type, op, route;
} HvdShape;

/* A place in a list of tensors linked by next_packed. */
typedef struct {
    HvdTensor *tensor;
    size_t offset;
} HvdCursor;

typedef struct {
    HvdShape shape;
    HvdCursor start; /* no tensor: this rank has no data for the slice, or its result is to be dropped */
    bool packed;
    bool tentative; /* its result may yet be dropped */
} HvdSlice;

/* Links `count` posted tensors by next_packed, with those that can share a slice side by side. */
HvdTensor *hvd_slice_arrange(const HvdLayout *layout, HvdTensor *first, size_t count);

/* Cuts the slice at the cursor and moves past it. `opening` is true for the first slice of a collective. */
void hvd_slice_cut(const HvdLayout *layout, HvdCursor *cursor, bool opening, HvdSlice *slice);

/* Copy from inputs and to outputs, and move the cursor. */
void hvd_slice_pack(const HvdLayout *layout, HvdCursor *cursor, char *to, size_t bytes);
void hvd_slice_unpack(const HvdLayout *layout, HvdCursor *cursor, const char *from, size_t bytes);

/* Whether the slice is one run of the caller's memory, which can be used where it lies. */
static inline bool hvd_slice_direct(const HvdSlice *slice)
{
    return slice->start.tensor && !slice->packed;
}

static inline const char *hvd_slice_input(const HvdSlice *slice)
{
    return (const char *)slice->start.tensor->input + slice->start.offset;
}

static inline char *hvd_slice_output(const HvdSlice *slice)
{
    return (char *)slice->start.tensor->output + slice->start.offset;
}
