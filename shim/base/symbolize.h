/* Maps a code address to its function and file. Unlike libunwind's lookup, this does not allocate, and does
 * not name a neighbouring function in a stripped library. Nor does it wait for a thread that is in dlopen. */
#pragma once

#include <stdint.h>

typedef struct {
    char function[256]; /* "?" if no symbol covers it */
    char file[64];
    uintptr_t offset; /* in that file, as addr2line takes it */
} HvdCode;

void hvd_symbolize(uintptr_t address, HvdCode *code);
