/* What an address of code belongs to. libunwind's own lookup allocates, and in a stripped library it gives
 * the name of a neighbour. This allocates nothing, and does not wait for a thread that is in dlopen. */
#pragma once

#include <stdint.h>

typedef struct {
    char function[256]; /* "?" if no symbol covers it */
    char file[64];
    uintptr_t offset; /* in that file, as addr2line takes it */
} HvdCode;

void hvd_code_at(uintptr_t address, HvdCode *code);
