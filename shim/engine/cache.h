/* Remembers which batch followed which. It learns only from what the ranks agreed on, so it is the same on
 * all of them, and they can act on its forecast without asking each other. */
#pragma once

#include "shim/collective/lane.h"

typedef struct {
    uint64_t after; /* the key of the batch before */
    HvdHeader header;
    size_t tensors;
    HvdOpening opening; /* empty until the batch has followed twice in a row */
} HvdForecast;

typedef struct {
    HvdForecast *entries;
    size_t capacity;
    uint64_t last;
} HvdCache;

/* The batch expected next, or NULL. */
const HvdForecast *hvd_cache_forecast(const HvdCache *cache);

/* Notes the batch that came: the first `count` tensors from `first` on. */
HvdStatus hvd_cache_learn(HvdCache *cache, const HvdLayout *layout, const HvdHeader *header, HvdTensor *first,
                          size_t count);

void hvd_cache_destroy(HvdCache *cache);
