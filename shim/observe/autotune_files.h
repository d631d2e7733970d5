#pragma once

#include "shim/base/identity.h"
#include "shim/engine/engine.h"

/* If the settings ask for it, has rank 0's engine tune itself, and keeps the log and the resulting INI file.
 */
void hvd_autotune_start(HvdEngine *engine, const HvdConfig *config, HvdIdentity job);
