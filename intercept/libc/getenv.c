/* The CUDA driver asks getenv which GPUs it may use, and a rank answers with its own. */
#include "intercept/libc/internal.h"
#include "shim/lifecycle/visible_gpus.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Allocators call getenv while they start. Looking up libc's may allocate, so the search is done here. */
static char *find(const char *name)
{
    size_t length = strlen(name);
    for (char **entry = environ; length && entry && *entry; entry++)
        if (!strncmp(*entry, name, length) && (*entry)[length] == '=')
            return *entry + length + 1;
    return NULL;
}

HVD_EXPORT char *getenv(const char *name)
{
    /* An IFUNC resolver may call this before the loader has relocated us, when we can call nothing. */
    static void *volatile own_address = (void *)&own_address;
    if (own_address != (void *)&own_address)
        return NULL;
    return hvd_gpus_translate(name, find(name));
}
