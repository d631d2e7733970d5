/* Which GPUs a rank's processes see. The driver takes them from CUDA_VISIBLE_DEVICES when it starts, and the
 * program may set that variable before then, in any way and to the same value on all ranks. So the rank's
 * GPU is chosen when the variable is read. */
#pragma once

#include "shim/job/identity.h"

/* For a rank's first process: finds the job's GPUs on this host, and sets the variable to the rank's. */
void hvd_gpus_share(HvdIdentity host);
/* For its descendants. */
void hvd_gpus_inherit(HvdIdentity host);

/* What getenv returns for the variable `name`, whose value in the environment is `value`. */
char *hvd_gpus_translate(const char *name, char *value);

/* Lets this process see the job's other GPUs behind its own, unless its driver has started. The list is
 * rotated by the rank, so whichever number the program picks means another GPU on each rank. Returns false
 * if the job has nothing to do with GPUs. */
int hvd_gpus_show_all(void);

/* The list that the driver gets. Call only if hvd_gpus_show_all has returned true. */
const char *hvd_gpus_visible(void);
