/* Where the ranks of a group are, and the sizes and algorithms that follow from it. */
#pragma once

#include "shim/kernel/kernel.h"

/* Ranks that share memory form a team. Its first rank, the leader, speaks for it on the wire. Without shared
 * memory every rank is a team. Ranks are numbered as in the group. */
typedef struct {
    const HvdKernels *kernels;
    const int *ids;                           /* what messages call each rank */
    int *members, member_count, member_index; /* this rank's team */
    int *leaders, team_count, team_index;

    /* The same on every rank. */
    size_t slice_bytes;
    size_t eager_bytes;    /* if not 0, two messages of this size are faster than one longer one */
    unsigned window;       /* slices in flight; a power of two */
    size_t ring_bytes;     /* tensors from this size on take the ring */
    size_t doubling_bytes; /* other slices up to this size are exchanged whole */
    HvdType fp32_sums_as;  /* the type of an fp32 sum on the wire */
} HvdLayout;

enum { HVD_WIDEST_WINDOW = 8, HVD_DOUBLING_BYTES = 16384 /* the least doubling_bytes */ };

typedef enum {
    HVD_LAYOUT_CONFIGURED,
    HVD_LAYOUT_FLAT, /* the same without shared memory */
    HVD_LAYOUT_LEAN, /* no shared memory and the smallest buffers: what every group can fall back on */
} HvdLayoutKind;

/* `hosts` has a number for each rank, equal for the ranks of one host. Returns false if memory ran out. */
bool hvd_layout_init(HvdLayout *layout, HvdLayoutKind kind, const HvdConfig *config, bool long_messages,
                     int rank, int size, const int *hosts, const int *ids);
/* For a lane that runs behind the program's computation. It needs no more memory than before. */
void hvd_layout_stream(HvdLayout *layout);
/* Between two collectives. */
void hvd_layout_choose_algorithm(HvdLayout *layout, int64_t algorithm);
void hvd_layout_destroy(HvdLayout *layout);

static inline bool hvd_layout_wired(const HvdLayout *layout)
{
    return layout->team_count > 1;
}

static inline bool hvd_layout_is_pair(const HvdLayout *layout)
{
    return layout->member_count == 2 && !hvd_layout_wired(layout);
}
