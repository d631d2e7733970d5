/* libFuzzer's input, as the readers take it. */
#pragma once

#include <assert.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Returns the path of a file with that content. */
static inline const char *as_file(const uint8_t *data, size_t size)
{
    static int fd;
    static char path[32];
    if (!fd) {
        fd = memfd_create("input", 0);
        snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    }
    if (ftruncate(fd, 0) != 0 || pwrite(fd, data, size, 0) != (ssize_t)size)
        abort();
    return path;
}

/* For the caller to free. */
static inline char *as_text(const uint8_t *data, size_t size)
{
    return strndup((const char *)data, size);
}
