/* Translates Horovod's environment variables into values of our keys. */
#pragma once

#include "config/config.h"

/* Calls `assign` for each variable that is set. `is_its_own` means that the program has loaded the real
 * Horovod, which then writes the timeline and tunes itself. */
void hvd_horovod_read(bool is_its_own,
                      void (*assign)(void *context, const char *variable, int key, const char *value),
                      void *context);

/* The key that HOROVOD_<suffix> sets, or -1. */
int hvd_horovod_key(const char *suffix);

/* Lists the Horovod variables that are set but have no effect here. Returns false if there are none. */
bool hvd_horovod_list_meaningless(char *list, size_t size);
