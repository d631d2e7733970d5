/* Horovod's variables, as values of our keys. */
#pragma once

#include "config/config.h"

/* `is_its_own`: the program uses Horovod, which then writes the timeline and tunes itself. */
void hvd_horovod_read(bool is_its_own,
                      void (*assign)(void *context, const char *variable, int key, const char *value),
                      void *context);

/* The key that HOROVOD_<suffix> sets, or -1. */
int hvd_horovod_key(const char *suffix);

/* Those that are set and mean nothing here. False if there are none. */
bool hvd_horovod_list_meaningless(char *list, size_t size);
