/* The processes under this one, which as a subreaper also has the orphans. Keepers do not count. */
#pragma once

#include <stdbool.h>

/* Sends a signal to the children, or to all `generations`. */
void hvd_family_signal(int number, bool generations);

bool hvd_family_has_keeper(void);
