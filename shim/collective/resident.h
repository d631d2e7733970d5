/* Sums tensors that already lie in memory which all ranks of a host have mapped.
 *
 * Each rank lists where its tensors are. Once all have listed one, any rank may claim a piece of it, add up
 * every copy of that piece and write the sum back to all of them. On average that is S bytes read and S
 * written for each rank, with no staging, but one that is ahead can do more. Sums are in rank order, whoever
 * does them, as on the board, so both give the same bits. Nothing here waits. */
#pragma once

#include "shim/collective/tensor.h"
#include "shim/kernel/kernel.h"

enum { HVD_RESIDENT_LIST = 8192, HVD_RESIDENT_RANKS = 256 };

typedef struct {
    const HvdKernels *kernels;
    int rank, size;
    char *bases[HVD_RESIDENT_RANKS];
    size_t capacity;
    uint64_t listed;
} HvdResident;

/* The zeroed bytes that this takes at the end of each rank's memory. */
size_t hvd_resident_overhead(void);

/* Lists the next tensor, and returns its number. At most HVD_RESIDENT_LIST may be listed between two moments
 * at which all are summed. */
uint64_t hvd_resident_list(HvdResident *resident, const HvdTensor *tensor);

/* Whether some rank has listed fewer tensors than this one. */
bool hvd_resident_ahead(const HvdResident *resident);

/* Sums one piece of what all have listed. False if none is left to claim. */
bool hvd_resident_work(HvdResident *resident);

/* Whether a tensor that all have listed is summed here. If some rank has it elsewhere, none touches it. */
bool hvd_resident_serves(const HvdResident *resident, uint64_t number);
