#include "shim/observe/watchdog/syscall_restart.h"
#include "shim/base/file_io.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

HvdSystemCall hvd_system_call_of(pid_t thread)
{
    char path[64], text[256], *rest = text;
    snprintf(path, sizeof path, "/proc/self/task/%d/syscall", (int)thread);
    hvd_read_text(path, text, sizeof text);
    HvdSystemCall call = {.is_running = *text == 'r', .number = -1};
    if (*text < '0' || *text > '9')
        return call;
    call.number = strtol(rest, &rest, 10);
    for (int i = 0; i < HVD_SYSTEM_CALL_ARGUMENTS; i++)
        call.arguments[i] = strtoul(rest, &rest, 16);
    call.stack = strtoul(rest, &rest, 16);
    call.address = strtoul(rest, &rest, 16);
    return call;
}

bool hvd_system_call_can_resume(const HvdSystemCall *call)
{
    long number = call->number;
    return number != SYS_writev && number != SYS_sendmsg && number != SYS_sendfile && number != SYS_close &&
           !(number == SYS_recvmsg && call->arguments[2] & MSG_WAITALL);
}

static bool is_same(const HvdSystemCall *seen, const HvdSystemCall *found)
{
    return seen->address == found->address && seen->stack == found->stack &&
           !memcmp(seen->arguments, found->arguments, sizeof seen->arguments);
}

/* find_call reconstructs the call that has just returned. Its number is -1 if there is none or it is unknown.
 * The result has overwritten one register, whose old value only `seen` can supply, and only if the thread has
 * not gone on to another call since. */
#if defined(__x86_64__)
#define RESULT(machine) ((machine)->gregs[REG_RAX])

static HvdSystemCall find_call(const HvdSystemCall *seen, const mcontext_t *machine)
{
    enum { LOAD_EAX = 0xb8 };
    const uintptr_t *words = (const uintptr_t *)machine->gregs;
    HvdSystemCall call = {
        false,
        -1,
        {words[REG_RDI], words[REG_RSI], words[REG_RDX], words[REG_R10], words[REG_R8], words[REG_R9]},
        words[REG_RSP],
        words[REG_RIP]};
    const uint8_t *next = (const uint8_t *)call.address; /* NOLINT(performance-no-int-to-ptr) */
    /* The instruction leaves its return address in rcx. */
    if (words[REG_RCX] != call.address)
        return call;
    if (is_same(seen, &call))
        call.number = seen->number;
    else if (RESULT(machine) == -EINTR && next[-7] == LOAD_EAX && !next[-4] && !next[-3])
        call.number = next[-6] | next[-5] << 8;
    return call;
}

static void repeat(const HvdSystemCall *call, mcontext_t *machine)
{
    machine->gregs[REG_RIP] -= 2;
    machine->gregs[REG_RAX] = call->number;
}
#elif defined(__aarch64__)
#define RESULT(machine) ((machine)->regs[0])

/* On arm64 the result overwrites the first argument. If that cannot be recovered, `address` is set to 0. */
static HvdSystemCall find_call(const HvdSystemCall *seen, const mcontext_t *machine)
{
    const uint32_t svc = 0xd4000001;
    const unsigned long long *words = machine->regs;
    HvdSystemCall call = {false,
                          (long)words[8],
                          {seen->arguments[0], words[1], words[2], words[3], words[4], words[5]},
                          machine->sp,
                          machine->pc};
    if (call.number == seen->number && is_same(seen, &call))
        return call;
    if ((long)RESULT(machine) != -EINTR || ((const uint32_t *)call.address)[-1] != svc)
        call.number = -1;
    call.address = 0;
    return call;
}

static void repeat(const HvdSystemCall *call, mcontext_t *machine)
{
    if (!call->address)
        return;
    machine->pc -= 4;
    machine->regs[0] = call->arguments[0];
}
#endif

/* Calls that restart_syscall can continue: the kernel keeps their deadline until the handler returns. */
static bool has_deadline(const HvdSystemCall *call)
{
#ifdef SYS_poll
    if (call->number == SYS_poll)
        return true;
#endif
    return call->number == SYS_nanosleep || call->number == SYS_futex ||
           call->number == SYS_restart_syscall ||
           (call->number == SYS_clock_nanosleep && !(call->arguments[1] & TIMER_ABSTIME));
}

/* Whether the call, if no signal came, would block until it has moved all its bytes. */
static bool moves_all(const HvdSystemCall *call)
{
    if (call->number != SYS_recvfrom)
        return call->number == SYS_write || call->number == SYS_sendto;
    int type = 0;
    getsockopt((int)call->arguments[0], SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type});
    return type == SOCK_STREAM && (call->arguments[3] & (MSG_WAITALL | MSG_PEEK)) == MSG_WAITALL;
}

void hvd_system_call_resume(const HvdSystemCall *seen, void *context)
{
    mcontext_t *machine = &((ucontext_t *)context)->uc_mcontext;
    HvdSystemCall call = find_call(seen, machine);
    const uintptr_t *words = call.arguments;
    long result = (long)RESULT(machine);
    if (result == -EINTR && has_deadline(&call)) {
        result = syscall(SYS_restart_syscall);
        RESULT(machine) = result < 0 ? -errno : result;
    } else if (result == -EINTR && call.number >= 0) {
        repeat(&call, machine);
    } else if (result > 0 && (uintptr_t)result < words[2] && moves_all(&call)) {
        long more = syscall(call.number, words[0], words[1] + result, words[2] - result, words[3], words[4],
                            words[5]);
        RESULT(machine) += more > 0 ? more : 0;
    }
}
