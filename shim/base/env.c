#include "shim/base/env.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

const char *hvd_env(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

int hvd_env_number(const char *name)
{
    const char *text = hvd_env(name);
    if (!text)
        return -1;
    char *end = NULL;
    long number = strtol(text, &end, 10);
    return *end || number < 0 || number > INT_MAX ? -1 : (int)number;
}

void hvd_env_set(const char *name, const char *format, ...)
{
    __typeof__(&setenv) set = dlsym(RTLD_NEXT, "setenv");
    char *value = NULL;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&value, format, arguments) >= 0) {
        (set ? set : setenv)(name, value, 1);
        free(value);
    }
    va_end(arguments);
}

void hvd_env_unset(const char *name)
{
    __typeof__(&unsetenv) unset = dlsym(RTLD_NEXT, "unsetenv");
    (unset ? unset : unsetenv)(name);
}
