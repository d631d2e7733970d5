/* Records the model for `hvdshim verify`. An adapter hands it over after each backward pass, on every rank.
 * These functions make no collective, so the caller may be any one thread. */
#pragma once

#include "shim/distribute/distribute.h"
#include "shim/distribute/verify/record_format.h"

int hvd_recorder_is_on(void);

/* Call once the program's buffered output has been written. The time from here to the end does not count as
 * the program's. */
void hvd_recorder_begin(void);

/* `array` is whole, contiguous and in host memory. `name` is the same in every run of the program, and no
 * other tensor of this `kind`, an HvdRecordKind, has it. */
void hvd_recorder_add(const char *name, int64_t kind, const HvdArray *array);

/* After the last step that is wanted, this ends the rank and does not return. */
int hvd_recorder_end(void);
