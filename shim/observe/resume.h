/* A signal cuts short a sleep or a poll, and a rank that is only slow must notice nothing of ours. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

typedef struct {
    long number;
    uintptr_t address; /* after its instruction; 0 if the thread is in none */
} HvdSystemCall;

/* Just before the signal is sent. */
HvdSystemCall hvd_system_call_of(pid_t thread);

/* The last thing in the handler, whose third argument is `context`. It may take as long as the call. */
void hvd_system_call_resume(HvdSystemCall seen, void *context);
