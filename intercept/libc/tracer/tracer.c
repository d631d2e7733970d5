/* Starts the tracer and follows the program's threads. The tracer is not the program's parent, so the program
 * keeps its process id, its signals and its exit status. */
#include "intercept/libc/tracer/tracer.h"
#include "intercept/libc/internal.h"
#include "shim/base/env.h"
#include "shim/base/log.h"
#include "shim/base/proc_info.h"
#include "shim/lifecycle/child_env.h"
#include "shim/lifecycle/startup.h"

#include <elf.h>
#include <inttypes.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>

typedef struct user_regs_struct Registers;

#if defined(__x86_64__)
enum { INSTRUCTION_BYTES = 2 };
#define NUMBER(registers) ((registers)->orig_rax)
#define RESULT(registers) ((registers)->rax)
#define NEXT_INSTRUCTION(registers) ((registers)->rip)
#define STACK(registers) ((registers)->rsp)
#define ARGUMENT(r, index) \
    (*(unsigned long long *[]){&(r)->rdi, &(r)->rsi, &(r)->rdx, &(r)->r10, &(r)->r8, &(r)->r9}[index])
#else
enum { INSTRUCTION_BYTES = 4 };
#define NUMBER(registers) ((registers)->regs[8])
#define RESULT(registers) ((registers)->regs[0])
#define NEXT_INSTRUCTION(registers) ((registers)->pc)
#define STACK(registers) ((registers)->sp)
#define ARGUMENT(registers, index) ((registers)->regs[index])
#endif

typedef struct Thread {
    struct Thread *next;
    bool is_in_call, is_mapping;
    uint64_t room; /* a page of its memory, for the paths that we put in place of its own */
    Registers before;
    HvdTracedCall call;
} Thread;

static Thread *threads;

static size_t transfer(bool writes, pid_t thread, uint64_t address, void *bytes, size_t count)
{
    /* In pages, because a string may end just before one that is not mapped. */
    size_t done = 0;
    for (ssize_t moved = 0; done < count; done += (size_t)moved) {
        size_t part = 4096 - (address + done) % 4096;
        struct iovec ours = {(char *)bytes + done, part < count - done ? part : count - done};
        /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
        struct iovec theirs = {(void *)(address + done), ours.iov_len};
        if ((moved = (writes ? process_vm_writev : process_vm_readv)(thread, &ours, 1, &theirs, 1, 0)) <= 0)
            break;
    }
    return done;
}

size_t hvd_tracee_read(pid_t thread, uint64_t address, void *bytes, size_t count)
{
    return transfer(false, thread, address, bytes, count);
}

size_t hvd_tracee_write(pid_t thread, uint64_t address, const void *bytes, size_t count)
{
    return transfer(true, thread, address, (void *)bytes, count);
}

static void move_registers(int request, pid_t thread, Registers *registers)
{
    ptrace(request, thread, NT_PRSTATUS, &(struct iovec){registers, sizeof *registers});
}

static void replace_call(pid_t thread, Registers registers, long number, const uint64_t *arguments)
{
    for (int i = 0; i < HVD_CALL_ARGUMENTS; i++)
        ARGUMENT(&registers, i) = arguments[i];
    NUMBER(&registers) = (uint64_t)number;
    move_registers(PTRACE_SETREGSET, thread, &registers);
#if defined(__aarch64__)
    ptrace(PTRACE_SETREGSET, thread, NT_ARM_SYSTEM_CALL, &(struct iovec){&(int){(int)number}, sizeof(int)});
#endif
}

static void enter_call(Thread *thread)
{
    HvdTracedCall *call = &thread->call;
    move_registers(PTRACE_GETREGSET, call->thread, &thread->before);
    /* A redirected call has been prepared already, if it had to wait for its page. */
    if (!thread->is_mapping || call->number != (long)NUMBER(&thread->before)) {
        hvd_traced_call_end(call);
        call->number = (long)NUMBER(&thread->before);
        for (int i = 0; i < HVD_CALL_ARGUMENTS; i++)
            call->arguments[i] = ARGUMENT(&thread->before, i);
        hvd_traced_call(call);
    }
    thread->is_mapping = call->outcome == HVD_CALL_REDIRECTED && !thread->room;
    if (thread->is_mapping) {
        replace_call(
            call->thread, thread->before, SYS_mmap,
            (uint64_t[]){0, PATH_MAX, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1ULL, 0});
    } else if (call->outcome == HVD_CALL_REDIRECTED) {
        hvd_tracee_write(call->thread, thread->room, call->bytes, sizeof call->bytes);
        call->arguments[call->replaced] = thread->room;
        replace_call(call->thread, thread->before, call->number, call->arguments);
    } else if (call->outcome == HVD_CALL_DONE) {
        replace_call(call->thread, thread->before, SYS_getpid, call->arguments);
    }
}

static void leave_call(Thread *thread)
{
    HvdTracedCall *call = &thread->call;
    Registers after, restored = thread->before;
    if (call->outcome == HVD_CALL_PASSED)
        return;
    move_registers(PTRACE_GETREGSET, call->thread, &after);
    if (thread->is_mapping && (long)RESULT(&after) > 0) {
        thread->room = RESULT(&after);
        NEXT_INSTRUCTION(&restored) -= INSTRUCTION_BYTES;
#if defined(__x86_64__)
        RESULT(&restored) = NUMBER(&restored);
#endif
    } else {
        RESULT(&restored) = call->outcome == HVD_CALL_DONE ? (uint64_t)call->result : RESULT(&after);
        thread->is_mapping = false;
        hvd_traced_call_end(call);
    }
    move_registers(PTRACE_SETREGSET, call->thread, &restored);
}

static Thread *thread_of(pid_t id)
{
    Thread *thread = threads;
    while (thread && thread->call.thread != id)
        thread = thread->next;
    if (!thread && (thread = calloc(1, sizeof *thread))) {
        thread->call.thread = id;
        thread->call.held = -1;
        thread->next = threads;
        threads = thread;
    }
    return thread;
}

static void forget(pid_t id)
{
    for (Thread **link = &threads, *thread; (thread = *link); link = &thread->next) {
        if (thread->call.thread == id) {
            *link = thread->next;
            hvd_traced_call_end(&thread->call);
            hvd_traced_forget(id, -1);
            free(thread);
            return;
        }
    }
}

/* Just after exec, the stack has the count of arguments, their addresses, and those of the variables. */
static uint64_t find_variable(pid_t thread, const char *name, char *value, size_t size)
{
    Registers registers;
    uint64_t count = 0, entry = 0;
    move_registers(PTRACE_GETREGSET, thread, &registers);
    hvd_tracee_read(thread, STACK(&registers), &count, sizeof count);
    for (uint64_t at = STACK(&registers) + (count + 2) * sizeof entry;
         hvd_tracee_read(thread, at, &entry, sizeof entry) && entry; at += sizeof entry) {
        if (hvd_tracee_read(thread, entry, value, strlen(name)) == strlen(name) &&
            !strncmp(value, name, strlen(name))) {
            value[hvd_tracee_read(thread, entry + strlen(name), value, size - 1)] = '\0';
            return entry + strlen(name);
        }
    }
    return 0;
}

/* Detaches from a program that loads the shim. That one needs no tracer, and may be the one that trains. */
static bool hand_over(pid_t thread)
{
    char text[2 * PATH_MAX];
    snprintf(text, sizeof text, "/proc/%d/exe", (int)thread);
    hvd_files_enter();
    HvdProgramKind kind = hvd_program_kind(text);
    hvd_files_leave();
    if (kind == HVD_PROGRAM_STATIC ||
        (kind == HVD_PROGRAM_DYNAMIC &&
         (!find_variable(thread, "_HVDSHIM_JOURNAL=", text, sizeof text) ||
          !find_variable(thread, "LD_PRELOAD=", text, sizeof text) || !hvd_child_env_preloads(text))))
        return false;
    uint64_t place = find_variable(thread, HVD_STREAM_VARIABLE "=", text, sizeof text);
    if (kind == HVD_PROGRAM_DYNAMIC && place && !strcmp(text, HVD_STREAM_TRACED)) {
        HvdStream stream = hvd_files_branch();
        hvd_files_assign(stream, thread);
        snprintf(text, sizeof text, HVD_STREAM_FORMAT, stream.ring, stream.since);
        hvd_tracee_write(thread, place, text, strlen(HVD_STREAM_TRACED));
    }
    if (kind == HVD_PROGRAM_FOREIGN && !hvd_files_are_real())
        kill(thread, SIGKILL);
    return true;
}

static void on_stop(Thread *thread, int status)
{
    pid_t id = thread->call.thread;
    int signal = WSTOPSIG(status), event = status >> 16;
    if (event == PTRACE_EVENT_STOP && signal != SIGTRAP) {
        ptrace(PTRACE_LISTEN, id, NULL, NULL);
        return;
    }
    if (event == PTRACE_EVENT_EXEC) {
        forget(id);
        if (hand_over(id)) {
            ptrace(PTRACE_DETACH, id, NULL, NULL);
            return;
        }
        if ((thread = thread_of(id)))
            thread->is_in_call = true;
    } else if (signal == (SIGTRAP | 0x80)) {
        thread->is_in_call = !thread->is_in_call;
        (thread->is_in_call ? enter_call : leave_call)(thread);
    }
    ptrace(PTRACE_SYSCALL, id, NULL, (long)(event || signal == (SIGTRAP | 0x80) ? 0 : signal));
}

static _Noreturn void trace(pid_t program, int from_program, int to_program, HvdStream stream)
{
    pid_t own = getpid();
    sigset_t all;
    sigfillset(&all);
    sigdelset(&all, SIGSYS);
    sigprocmask(SIG_SETMASK, &all, NULL);
    signal(SIGCHLD, SIG_DFL);
    prctl(PR_SET_NAME, "hvdshim-tracer");
    char permission = 0;
    bool is_attached = write(to_program, &own, sizeof own) == sizeof own &&
                       read(from_program, &permission, 1) == 1 &&
                       ptrace(PTRACE_SEIZE, program, NULL,
                              PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK |
                                  PTRACE_O_TRACEVFORK | PTRACE_O_TRACEEXEC | PTRACE_O_EXITKILL) == 0;
    if (is_attached)
        hvd_files_follow(stream);
    if (write(to_program, &is_attached, 1) != 1 || !is_attached)
        _exit(EXIT_FAILURE);
    /* Whoever reads the program's pipes must not wait for us. */
    hvd_close_all_but(NULL, 0);
    while (open("/dev/null", O_RDWR) < STDERR_FILENO && errno != ENOENT)
        continue;
    hvd_files_leave();
    int status = 0;
    for (pid_t id; (id = waitpid(-1, &status, __WALL)) > 0;) {
        Thread *thread = WIFSTOPPED(status) ? thread_of(id) : NULL;
        /* Until it has become the program, the process needs no help. */
        if (thread && id == program && status >> 16 != PTRACE_EVENT_EXEC)
            ptrace(PTRACE_CONT, id, NULL, (long)(status >> 16 ? 0 : WSTOPSIG(status)));
        else if (thread)
            on_stop(thread, status), program = 0;
        else
            forget(id);
    }
    _exit(EXIT_SUCCESS);
}

static bool start_tracer(void)
{
    int up[2], down[2];
    pid_t program = getpid(), tracer = 0;
    HvdStream stream = hvd_files_stream_for_exec();
    if (pipe2(up, O_CLOEXEC) != 0 || pipe2(down, O_CLOEXEC) != 0)
        return false;
    pid_t middle = fork();
    if (middle == 0 && setsid() > 0 && fork() == 0)
        trace(program, down[0], up[1], stream);
    if (middle == 0)
        _exit(EXIT_SUCCESS);
    close(up[1]);
    bool is_attached = false;
    if (middle > 0)
        waitpid(middle, NULL, 0);
    if (middle < 0 || read(up[0], &tracer, sizeof tracer) != sizeof tracer)
        return false;
    prctl(PR_SET_PTRACER, tracer); /* Yama otherwise lets only ancestors attach */
    return write(down[1], "", 1) == 1 && read(up[0], &is_attached, 1) == 1 && is_attached;
}

/* The last resort for a program that cannot be traced. False if the kernel lacks Landlock, whose first
 * version is declared here because older headers lack it. */
static bool forbid_writing(void)
{
    enum {
        CREATE_RULESET = 444,
        ADD_RULE,
        RESTRICT_SELF,
        PATH_BENEATH = 1,
        WRITE_FILE = 2,
        ALL_CHANGES = 0x1ff2
    };
    struct __attribute__((packed)) {
        uint64_t allowed;
        int32_t folder;
    } devices = {WRITE_FILE, open("/dev", O_PATH | O_CLOEXEC)};
    long rules = syscall(CREATE_RULESET, &(uint64_t){ALL_CHANGES}, sizeof(uint64_t), 0);
    return rules >= 0 && syscall(ADD_RULE, rules, PATH_BENEATH, &devices, 0) == 0 &&
           syscall(RESTRICT_SELF, rules, 0) == 0;
}

__attribute__((constructor(HVD_STARTUP_PRIORITY + 2))) static void become_program(int argc, char **argv)
{
    char path[PATH_MAX];
    const char *wanted = hvd_env(HVD_TRACE_VARIABLE);
    if (!argc || !wanted || !hvd_files_enter())
        return;
    snprintf(path, sizeof path, "%s", wanted);
    hvd_env_unset(HVD_TRACE_VARIABLE);
    if (hvd_child_env_preloads(hvd_env("LD_PRELOAD")))
        hvd_env_set(HVD_STREAM_VARIABLE, HVD_STREAM_TRACED);
    if (!start_tracer()) {
        hvd_files_unfollow();
        if (hvd_child_env_is_traced())
            hvd_env_unset(HVD_STREAM_VARIABLE);
        if (!hvd_files_are_real() && !forbid_writing()) {
            hvd_log(
                HVD_FATAL,
                "%s makes its own system calls, and this system allows neither ptrace nor Landlock to keep "
                "it from changing rank 0's files. Run it before the job",
                path);
            _exit(126);
        }
    }
    NEXT(execve)(path, argv, environ);
    hvd_log(HVD_FATAL, "cannot run %s: %s", path, strerror(errno));
    _exit(126);
}
