/* Thread-local variables, and starting the shim's own threads. */
#pragma once

#include <pthread.h>
#include <signal.h>

/* The default TLS model would call into the dynamic loader, which may allocate. */
#define HVD_TLS _Thread_local __attribute__((tls_model("initial-exec")))

/* pthread_create with all signals blocked, so that the program's signals keep going to its own threads. */
static inline int hvd_thread_start(pthread_t *thread, void *(*run)(void *), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}
