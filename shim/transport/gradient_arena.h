/* Memory that a framework allocates gradients from, and that the other ranks of the host can reach. A process
 * has one. It is a sparse segment, so only the blocks in use cost memory. */
#pragma once

#include "shim/transport/segment.h"

/* The same on every rank of a host. */
size_t hvd_arena_size(void);

/* Creates the arena, and returns its base, or NULL. The offer stays open. The last `spare` bytes are the
 * caller's. */
char *hvd_arena_open(HvdSegmentOffer *offer, size_t spare);

/* Allows two more blocks of this size: a gradient, and a temporary that looks like one. */
void hvd_arena_expect(size_t bytes);

/* Blocks are handed out only while this is on. */
void hvd_arena_capture(bool on);

/* For the framework's allocator, from any thread. NULL or false means: use the real one. */
void *hvd_arena_allocate(size_t bytes);
bool hvd_arena_free(void *block);

/* Whether the allocator has been seen to bring both kinds of call here. */
bool hvd_arena_is_wired(void);
