#include "shim/collective/layout.h"
#include "shim/base/log.h"

#include <stdlib.h>
#include <sys/param.h>

#define KIB ((size_t)1024)

/* Just under the 64 KiB up to which Open MPI's TCP transport sends without a rendezvous. In a ring on a
 * full link, the rendezvous would queue behind the data and leave gaps. */
#define MESSAGE_BYTES (63 * KIB)

static void find_teams(HvdLayout *layout, bool by_host, int rank, int size, const int *hosts)
{
    for (int r = 0; r < size; r++) {
        int team = by_host ? 0 : layout->team_count;
        while (team < layout->team_count && hosts[layout->leaders[team]] != hosts[r])
            team++;
        if (team == layout->team_count)
            layout->leaders[layout->team_count++] = r;
        if (r == rank) {
            layout->team_index = team;
            layout->member_index = layout->member_count;
        }
        if (r == rank || (by_host && hosts[r] == hosts[rank]))
            layout->members[layout->member_count++] = r;
    }
}

static void choose_sizes(HvdLayout *layout, HvdLayoutKind kind, const HvdConfig *config, bool long_messages)
{
    size_t teams = (size_t)layout->team_count;
    if (kind == HVD_LAYOUT_LEAN) {
        layout->slice_bytes = 32 * KIB;
        layout->window = 1;
    } else if (teams == 1) {
        /* Two slices in flight stay in the L2 cache. */
        layout->slice_bytes = layout->member_count <= 8 ? 128 * KIB : 256 * KIB;
        layout->window = 2;
    } else if (teams == 2 && config->engine_algorithm != HVD_ALGORITHM_RING) {
        /* A slice is one message, long enough to pay for its rendezvous. */
        layout->slice_bytes = 512 * KIB;
        layout->window = 2;
        layout->eager_bytes = long_messages ? 0 : MESSAGE_BYTES;
    } else {
        layout->slice_bytes = MIN(teams * MESSAGE_BYTES, 1024 * KIB);
        layout->window = layout->slice_bytes <= 256 * KIB ? HVD_WIDEST_WINDOW : 4;
    }

    layout->doubling_bytes = teams == 2 ? layout->slice_bytes : HVD_DOUBLING_BYTES;
    hvd_layout_choose_algorithm(layout, config->engine_algorithm);
}

/* A rendezvous waits until both progress threads have a core. Eager messages keep the link busy meanwhile. */
void hvd_layout_stream(HvdLayout *layout)
{
    if (!layout->eager_bytes)
        return;
    layout->slice_bytes = layout->doubling_bytes = layout->eager_bytes;
    layout->window = HVD_WIDEST_WINDOW;
    layout->eager_bytes = 0;
}

void hvd_layout_choose_algorithm(HvdLayout *layout, int64_t algorithm)
{
    /* Between two teams, doubling moves no more bytes than the ring, in half the steps. */
    if (layout->team_count > 1 && algorithm == HVD_ALGORITHM_RING)
        layout->ring_bytes = 0;
    else if (layout->team_count <= 2 || algorithm == HVD_ALGORITHM_BUTTERFLY)
        layout->ring_bytes = SIZE_MAX;
    else
        layout->ring_bytes = (size_t)layout->team_count * 16 * KIB;
}

bool hvd_layout_init(HvdLayout *layout, HvdLayoutKind kind, const HvdConfig *config, bool long_messages,
                     int rank, int size, const int *hosts, const int *ids)
{
    *layout = (HvdLayout){
        .kernels = hvd_kernels_select((HvdKernelChoice)config->engine_kernel),
        .ids = ids,
        .members = hvd_allocate(2 * (size_t)size, sizeof(int)),
    };
    if (!layout->members)
        return false;
    layout->leaders = layout->members + size;

    bool one_host = true;
    for (int r = 1; r < size; r++)
        one_host &= hosts[r] == hosts[0];
    bool shares = kind == HVD_LAYOUT_CONFIGURED && config->engine_shared_memory;
    find_teams(layout, shares && (one_host || config->engine_hierarchical), rank, size, hosts);
    choose_sizes(layout, kind, config, long_messages);
    /* Falling back from shared memory must not cost precision. */
    layout->fp32_sums_as = one_host && config->engine_shared_memory
                               ? HVD_F32
                               : hvd_compressed_type(HVD_F32, config->engine_compression);
    return true;
}

void hvd_layout_destroy(HvdLayout *layout)
{
    free(layout->members);
    layout->members = layout->leaders = NULL;
}
