/* Restarts the system call that the watchdog's signal has interrupted. A signal cuts short a sleep, a poll or
 * a long write, and a rank that is only slow must not notice that its stack was read. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

enum { HVD_SYSTEM_CALL_ARGUMENTS = 6 };

typedef struct {
    bool is_running; /* running or runnable; then the other fields are unknown */
    long number;
    uintptr_t arguments[HVD_SYSTEM_CALL_ARGUMENTS], stack;
    uintptr_t address; /* just after the system call instruction; 0 if the thread is in no call */
} HvdSystemCall;

/* Reads which system call a thread is in. Call it just before the signal is sent. */
HvdSystemCall hvd_system_call_of(pid_t thread);

/* False for the few calls that cannot be resumed once a signal has ended them halfway. */
bool hvd_system_call_can_resume(const HvdSystemCall *call);

/* Call it last in the signal handler, whose third argument is `context`. It blocks as the call would. */
void hvd_system_call_resume(const HvdSystemCall *seen, void *context);
