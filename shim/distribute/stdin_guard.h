/* Under a launcher other than ours, only rank 0 may get the job's standard input. Another rank that reads it
 * would go on with different data, so such a read stops the job. */
#pragma once

#include "shim/job/launcher_env.h"

/* Call in the first process of a rank. Marks its standard input if that is not the same as rank 0's. */
void hvd_input_mark(HvdLauncher launcher);

/* Whether this process still has the marked input, and not one that a wrapper has redirected since. */
int hvd_input_is_unshared(void);

/* Both return -1 if they fail the job. hvd_input_check fails it if anything has read the marked input. */
int hvd_input_refuse(void);
int hvd_input_check(void);
