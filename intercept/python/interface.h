#pragma once

#include <stdint.h>

/* One entry of the table that Python reads, made from a line of interface.def.
 * `value` is an address, a constant, a field's offset or a structure's size. */
typedef struct {
    const char *kind, *name, *type;
    intptr_t value;
} HvdPythonEntry;

/* Ends with an entry that has no kind. The library exports none of these names. */
extern const HvdPythonEntry hvd_python_interface[];
