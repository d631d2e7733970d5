/* Under another launcher than ours, ranks other than 0 may not have its standard input. One that reads there
 * would go on with other data, so it stops the job. */
#pragma once

#include "shim/base/launcher.h"

/* In the first process of a rank. */
void hvd_input_mark(HvdLauncher launcher);

/* Whether this process has that input, and not one that a wrapper has given it since. */
int hvd_input_is_unshared(void);

/* These return -1 if they fail the job. The second does so if stdio, and so std::cin, has read to its end. */
int hvd_input_refuse(void);
int hvd_input_check(void);
