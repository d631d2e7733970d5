/* Under `hvdshim verify`, an adapter hands over the model after each backward pass, on every rank. These make
 * no collective, so any one thread may call them. */
#pragma once

#include "shim/replica/recording.h"
#include "shim/replica/replica.h"

int hvd_recorder_is_on(void);

/* Call once the program's buffered output has been written. The time from here to the end does not count as
 * the program's. */
void hvd_recorder_begin(void);

/* `array` is whole, contiguous and in host memory. `name` is the same in every run of the program, and no
 * other tensor of this `kind`, an HvdRecordKind, has it. */
void hvd_recorder_add(const char *name, int64_t kind, const HvdArray *array);

/* After the last step that is wanted, this ends the rank and does not return. */
int hvd_recorder_end(void);
