/* What gradients are called in messages and in the timeline. */
#include "shim/distribute/internal.h"

#include <stdio.h>

static HvdTrack tracks[HVD_TRACK_POSTED];

void hvd_gradients_name(int64_t first, const char *names, int64_t count)
{
    for (int64_t index = first; index < first + count && index < HVD_TRACK_POSTED;
         index++, names += strlen(names) + 1)
        tracks[index] = *names ? hvd_track_named(names) : 0;
}

HvdTrack hvd_gradient_track(size_t index)
{
    char name[32];
    if (index < HVD_TRACK_POSTED && !tracks[index] && snprintf(name, sizeof name, "gradient %zu", index))
        tracks[index] = hvd_track_named(name);
    return index < HVD_TRACK_POSTED ? tracks[index] : 0;
}
