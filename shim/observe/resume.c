#include "shim/observe/resume.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

HvdSystemCall hvd_system_call_of(pid_t thread)
{
    char path[64], text[256] = "";
    snprintf(path, sizeof path, "/proc/self/task/%d/syscall", (int)thread);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    (void)!read(fd, text, sizeof text - 1);
    close(fd);
    const char *last = strrchr(text, ' ');
    bool is_in_one = last && *text >= '0' && *text <= '9';
    return (HvdSystemCall){strtol(text, NULL, 10), is_in_one ? strtoul(last, NULL, 16) : 0};
}

#if defined(__x86_64__)
/* For these the kernel has kept the deadline, until the handler returns. */
static bool has_deadline(long number, const greg_t *registers)
{
    return number == SYS_nanosleep || number == SYS_poll || number == SYS_futex ||
           number == SYS_restart_syscall ||
           (number == SYS_clock_nanosleep && !(registers[REG_RSI] & TIMER_ABSTIME));
}

void hvd_system_call_resume(HvdSystemCall seen, void *context)
{
    enum { LOAD_EAX = 0xb8 };
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const uint8_t *next = (const uint8_t *)registers[REG_RIP]; /* NOLINT(performance-no-int-to-ptr) */
    /* The instruction leaves its return address in rcx. */
    if (registers[REG_RAX] != -EINTR || registers[REG_RCX] != registers[REG_RIP])
        return;
    /* The thread may have gone on to another call since it was seen. */
    long number = seen.address == (uintptr_t)next                  ? seen.number
                  : next[-7] == LOAD_EAX && !next[-4] && !next[-3] ? next[-6] | next[-5] << 8
                                                                   : -1;
    if (has_deadline(number, registers)) {
        long result = syscall(SYS_restart_syscall);
        registers[REG_RAX] = result < 0 ? -errno : result;
    } else if (number >= 0) {
        registers[REG_RIP] -= 2;
        registers[REG_RAX] = number;
    }
}
#else
void hvd_system_call_resume(HvdSystemCall seen, void *context)
{
    (void)seen, (void)context;
}
#endif
