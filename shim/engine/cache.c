#include "shim/engine/cache.h"
#include "shim/base/log.h"

#include <stdlib.h>

const HvdForecast *hvd_cache_forecast(const HvdCache *cache)
{
    if (!cache->entries)
        return NULL;
    const HvdForecast *entry = &cache->entries[cache->last % cache->capacity];
    return entry->after == cache->last && entry->opening.count ? entry : NULL;
}

HvdStatus hvd_cache_learn(HvdCache *cache, const HvdLayout *layout, const HvdHeader *header, HvdTensor *first,
                          size_t count)
{
    if (!cache->capacity)
        return HVD_OK;
    if (!cache->entries)
        cache->entries = hvd_allocate(cache->capacity, sizeof *cache->entries);
    if (!cache->entries)
        return HVD_FAILED;
    HvdForecast *entry = &cache->entries[cache->last % cache->capacity];
    if (entry->after != cache->last || entry->header.key != header->key)
        *entry = (HvdForecast){.after = cache->last, .header = *header, .tensors = count};
    else if (!entry->opening.count)
        entry->opening = hvd_lane_opening(layout, hvd_slice_arrange(layout, first, count));
    cache->last = header->key;
    return HVD_OK;
}

void hvd_cache_destroy(HvdCache *cache)
{
    free(cache->entries);
    cache->entries = NULL;
}
