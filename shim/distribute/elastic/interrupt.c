#include "shim/replica/interrupt.h"
#include "shim/base/slate.h"

#include <errno.h>
#include <signal.h>
#include <unistd.h>

static struct sigaction handlers[2];
static volatile sig_atomic_t interrupted;

/* Programs also use that signal to end themselves and their children. */
static bool is_preemption(const HvdSlate *slate, pid_t sender)
{
    bool is_child = slate && getpid() != slate->trainer;
    return slate && !slate->is_stopped && sender != getpid() &&
           !(is_child && (sender == slate->trainer || sender == getppid()));
}

static void on_signal(int number, siginfo_t *info, void *context)
{
    const struct sigaction *own = &handlers[number == SIGTERM];
    HvdSlate *slate = hvd_slate();
    if (number == SIGTERM && is_preemption(slate, info->si_pid)) {
        int error = errno;
        bool is_handled = getpid() == slate->trainer && own->sa_handler != SIG_DFL;
        slate->has_own_handler |= is_handled;
        slate->is_preempted = slate->wants_pause = true;
        hvd_slate_ring();
        errno = error;
        if (!is_handled)
            return;
    }
    interrupted = true;
    if (own->sa_handler == SIG_DFL) {
        sigaction(number, own, NULL);
        raise(number);
    } else if (own->sa_flags & SA_SIGINFO) {
        own->sa_sigaction(number, info, context);
    } else {
        own->sa_handler(number);
    }
}

static void watch(int number, bool even_by_default)
{
    struct sigaction ours;
    if (sigaction(number, NULL, &ours) != 0 || ours.sa_sigaction == on_signal || ours.sa_handler == SIG_IGN ||
        (ours.sa_handler == SIG_DFL && !even_by_default))
        return;
    handlers[number == SIGTERM] = ours;
    ours.sa_flags |= SA_SIGINFO | (ours.sa_handler == SIG_DFL ? SA_RESTART : 0);
    ours.sa_sigaction = on_signal;
    sigaction(number, &ours, NULL);
}

void hvd_interrupts_watch(void)
{
    bool is_elastic = hvd_slate(); /* the handler must not be the first to look */
    watch(SIGINT, false);
    watch(SIGTERM, is_elastic);
}

void hvd_interrupts_shelter(void)
{
    if (hvd_slate())
        watch(SIGTERM, true);
}

bool hvd_interrupted(void)
{
    return interrupted;
}
