/* The CUDA driver asks getenv which GPUs it may use, and a rank answers with its own. */
#include "intercept/libc/internal.h"
#include "shim/lifecycle/visible_gpus.h"

#include <stdlib.h>

HVD_EXPORT char *getenv(const char *name)
{
    return hvd_gpus_translate(name, NEXT(getenv)(name));
}
