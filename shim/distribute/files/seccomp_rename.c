/* Rust's tempfile crate, and so safetensors, renames by a system call of its own, past libc. On ranks other
 * than 0 the kernel turns such a call into a signal, and the handler makes it in the view. */
#include "shim/distribute/files/internal.h"

#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

/* The filter lets our own renames through by this value in the sixth argument, which these calls do not use.
 */
enum { PASSWORD = 0x68766473 };

#if defined(__x86_64__)
#define ARCHITECTURE AUDIT_ARCH_X86_64
#define ARGUMENT(state, index) ((state)->gregs[(int[]){REG_RDI, REG_RSI, REG_RDX, REG_R10, REG_R8}[index]])
#define RESULT(state) ((state)->gregs[REG_RAX])
#else
#define ARCHITECTURE AUDIT_ARCH_AARCH64
#define ARGUMENT(state, index) ((state)->regs[index])
#define RESULT(state) ((state)->regs[0])
#endif

int hvd_rename(int from_folder, const char *from, int to_folder, const char *to, unsigned flags)
{
    return (int)syscall(flags ? SYS_renameat2 : SYS_renameat, from_folder, from, to_folder, to, flags,
                        PASSWORD);
}

static void on_trap(int number, siginfo_t *info, void *context)
{
    if (info->si_syscall != SYS_renameat && info->si_syscall != SYS_renameat2) {
        signal(number, SIG_DFL);
        raise(number);
        return;
    }
    mcontext_t *state = &((ucontext_t *)context)->uc_mcontext;
    int error = errno;
    bool entered = hvd_files_enter();
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    const char *from = (const char *)ARGUMENT(state, 1), *to = (const char *)ARGUMENT(state, 3);
    int result = (entered ? hvd_rename_unordered
                          : hvd_rename)((int)ARGUMENT(state, 0), from, (int)ARGUMENT(state, 2), to,
                                        info->si_syscall == SYS_renameat2 ? (unsigned)ARGUMENT(state, 4) : 0);
    RESULT(state) = result == 0 ? 0 : -errno;
    if (entered)
        hvd_files_leave();
    errno = error;
}

void hvd_seccomp_handle_renames(void)
{
    sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = on_trap, .sa_flags = SA_SIGINFO | SA_NODEFER},
              NULL);
}

void hvd_files_trap_renames(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, arch)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, ARCHITECTURE, 0, 6),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_renameat, 1, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_renameat2, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[5])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, PASSWORD, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    /* Without the flag, older kernels also turn on a mitigation that slows arithmetic down. */
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0)
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW,
                &(struct sock_fprog){sizeof rules / sizeof *rules, rules});
}
