/* The operators through which a value on a GPU, or a size that depends on one, reaches the program. */
#pragma once

#include "intercept/libtorch/sharded/sharded.h"

typedef enum { HVD_READS_NEVER, HVD_READS_ALWAYS, HVD_READS_IF_TO_CPU, HVD_READS_IF_INTO_CPU } HvdRead;

HvdRead hvd_read_of(const char *name);

/* Replaces each whole operand that the operator reads from the GPU by rank 0's, if they differ. */
void hvd_read_share(HvdRead read, const HvdVector *stack, int64_t site);
