/* A signal reaches each rank at another point of its step. A program that catches it and saves has done
 * nothing wrong, so the guards must know. In an elastic job, SIGTERM also announces a preemption. */
#pragma once

#include <stdbool.h>

void hvd_interrupts_watch(void);
bool hvd_interrupted(void);

/* For a data loader's worker, which has a handler of its own and must last until the pause. */
void hvd_interrupts_shelter(void);
