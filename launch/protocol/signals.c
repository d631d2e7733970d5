#include "launch/protocol/signals.h"

#include <sys/signalfd.h>

const HvdSignalMapping hvd_signal_map[HVD_SIGNAL_MAPPINGS] = {{SIGINT, SIGVTALRM}, {SIGTERM, SIGPROF},
                                                              {SIGHUP, SIGXFSZ},   {SIGQUIT, SIGSYS},
                                                              {SIGUSR1, SIGUSR1},  {SIGUSR2, SIGUSR2}};

int hvd_signals_take_over(bool only_orders)
{
    sigset_t blocked, watched;
    sigemptyset(&blocked);
    signal(SIGCHLD, SIG_DFL);
    sigaddset(&blocked, SIGCHLD);
    sigaddset(&blocked, SIGPIPE);
    if (only_orders)
        sigaddset(&blocked, HVD_SIGNAL_ORDER);
    watched = blocked;
    for (int i = 0; i < HVD_SIGNAL_MAPPINGS; i++) {
        struct sigaction action;
        if (sigaction(hvd_signal_map[i].meant, NULL, &action) == 0 && action.sa_handler != SIG_IGN)
            sigaddset(&blocked, hvd_signal_map[i].meant);
    }
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    return signalfd(-1, only_orders ? &watched : &blocked, SFD_CLOEXEC);
}
