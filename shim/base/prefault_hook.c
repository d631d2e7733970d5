#include "shim/base/pages.h"

void (*_Atomic hvd_pages_fill)(const void *address);
