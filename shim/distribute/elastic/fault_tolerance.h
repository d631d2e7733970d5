/* Lets a job go on after it loses a rank (on_failure = continue). Each sum is made in a staging buffer, and
 * counts only if every rank then votes for it. Otherwise the survivors form a new group and repeat the sum,
 * so all of them always have the same results. */
#pragma once

#include "shim/distribute/distribute.h"
#include "shim/transport/fault_tolerance_vote.h"

/* Whether the launcher lets the job lose a rank. */
bool hvd_fault_tolerance_is_wanted(void);

/* Call once the first group exists. Copies `hosts`. If `chosen` is NULL, warns that the job would restart. */
int hvd_fault_tolerance_start(const HvdAgreement *chosen, const int *hosts);

bool hvd_fault_tolerance_is_on(void);
int hvd_fault_tolerance_losses(void);

/* Reduces the dense arrays of `table` that are in host memory: all of them over the same ranks. */
int hvd_fault_tolerance_reduce(const HvdArray *table, size_t count, HvdOp op);

/* Call between two passes, where the survivors can divide the batches anew. */
void hvd_fault_tolerance_end_pass(void);

/* Renumbers the survivors in hvd_policy. */
void hvd_fault_tolerance_take_places(void);
