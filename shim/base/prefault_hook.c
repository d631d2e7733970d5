#include "shim/base/prefault_hook.h"

void (*_Atomic hvd_pages_fill)(const void *address);
