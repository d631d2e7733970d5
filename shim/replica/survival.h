/* on_failure = continue. A sum is made in a buffer of its own, and counts only if every rank then votes for
 * it. Otherwise the survivors form a new group and repeat it, so all of them always have the same results. */
#pragma once

#include "shim/observe/watch.h"
#include "shim/replica/replica.h"
#include "shim/transport/council.h"

/* Whether the launcher lets the job lose a rank. */
bool hvd_survival_is_wanted(void);

/* Once the first group stands. Copies `hosts`. Without a council, says that the job would restart. */
int hvd_survival_start(const HvdCouncil *chosen, HvdCircle *watched, const int *hosts);

bool hvd_survival_is_on(void);
int hvd_survival_losses(void);

/* Reduces the dense arrays of `table` that are in host memory: all of them over the same ranks. */
int hvd_survival_reduce(const HvdArray *table, size_t count, HvdOp op);

/* Between two passes, where the survivors can slice anew. */
void hvd_survival_end_pass(void);

/* Numbers the survivors anew in hvd_policy. */
void hvd_survival_take_places(void);
