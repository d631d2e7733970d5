/* Starts autotuning, and writes its log and the resulting INI file. */
#pragma once

#include "shim/engine/engine.h"
#include "shim/job/identity.h"

/* Does nothing except on rank 0 with autotuning enabled. If `engine` is NULL, it only warns. */
void hvd_autotune_start(HvdEngine *engine, const HvdConfig *config, HvdIdentity job);
