/* A signal reaches each rank at another point of its step. A program that catches it and saves has done
 * nothing wrong, so the guards must know. */
#include "shim/replica/internal.h"

#include <signal.h>

static struct sigaction handlers[2];
static volatile sig_atomic_t interrupted;

static void on_signal(int number, siginfo_t *info, void *context)
{
    const struct sigaction *own = &handlers[number == SIGTERM];
    interrupted = true;
    if (own->sa_flags & SA_SIGINFO)
        own->sa_sigaction(number, info, context);
    else
        own->sa_handler(number);
}

void hvd_interrupts_watch(void)
{
    for (int i = 0; i < 2; i++) {
        int number = i ? SIGTERM : SIGINT;
        if (sigaction(number, NULL, &handlers[i]) != 0 || handlers[i].sa_handler == SIG_DFL ||
            handlers[i].sa_handler == SIG_IGN)
            continue;
        struct sigaction ours = handlers[i];
        ours.sa_sigaction = on_signal;
        ours.sa_flags |= SA_SIGINFO;
        sigaction(number, &ours, NULL);
    }
}

bool hvd_interrupted(void)
{
    return interrupted;
}
