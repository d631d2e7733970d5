/* Prints the stack of a late thread. The thread walks its native and Python stacks in a signal handler, which
 * needs neither malloc nor the GIL, and then goes on. The watchdog thread looks up the names. */
#include "shim/base/symbol.h"
#include "shim/base/symbolize.h"
#include "shim/bindings/unwind.h"
#include "shim/observe/watchdog/internal.h"
#include "shim/observe/watchdog/syscall_restart.h"

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define TIMEOUT (500 * HVD_MILLISECOND)
enum { MOST_FRAMES = 48, PYTHON_BYTES = 8192 };

#define FIELD(name, ...) int (*name)(__VA_ARGS__);
static struct {
    HVD_UNWIND_FUNCTIONS(FIELD)
} unwind;

static int signal_number, python_file = -1;
static int (*python_is_running)(void), (*python_run)(const char *, void *);
static void (*_Atomic python_handler)(int);

static uintptr_t frames[MOST_FRAMES];
static int frame_count;
static _Atomic bool is_wanted, is_taken;
static HvdSystemCall blocked_in;

static void walk_stacks(int number, void *context)
{
    static HvdUnwindCursor cursor;
    bool has_frame = unwind.step && unwind.init_local2(&cursor, context, HVD_UNWIND_FROM_SIGNAL) == 0;
    for (frame_count = 0; has_frame && frame_count != MOST_FRAMES; has_frame = unwind.step(&cursor) > 0)
        unwind.get_reg(&cursor, HVD_UNWIND_IP, &frames[frame_count++]);
    if (python_handler && python_is_running())
        python_handler(number);
    is_taken = true;
}

static void on_signal(int number, siginfo_t *information, void *context)
{
    (void)information;
    int error = errno;
    HvdSystemCall call = blocked_in;
    if (atomic_exchange(&is_wanted, false))
        walk_stacks(number, context);
    /* A signal that comes after the watchdog has given up still interrupts a system call. */
    hvd_system_call_resume(&call, context);
    errno = error;
}

static void take_signal(struct sigaction *before)
{
    sigaction(
        signal_number,
        &(struct sigaction){.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_RESTART | SA_NODEFER},
        before);
}

/* faulthandler is the only way to read Python's stack that every version has. We register it, save its signal
 * handler, and call that from ours. */
static int borrow_faulthandler(void *unused)
{
    (void)unused;
    char code[256];
    struct sigaction theirs;
    snprintf(code, sizeof code,
             "try: __import__('faulthandler').register(%d, %d, False)\nexcept Exception: pass\n",
             signal_number, python_file);
    python_run(code, NULL);
    take_signal(&theirs);
    if (theirs.sa_handler != SIG_DFL && theirs.sa_sigaction != on_signal)
        python_handler = theirs.sa_handler;
    return 0;
}

static void prepare_python(void)
{
    int (*schedule)(int (*)(void *), void *) = dlsym(RTLD_DEFAULT, "Py_AddPendingCall");
    python_is_running = dlsym(RTLD_DEFAULT, "Py_IsInitialized");
    python_run = dlsym(RTLD_DEFAULT, "PyRun_SimpleStringFlags");
    if (schedule && python_is_running && python_run && python_is_running() &&
        (python_file = memfd_create("python-stack", MFD_CLOEXEC)) >= 0)
        schedule(borrow_faulthandler, NULL);
}

/* Loads libunwind in advance, because dlopen allocates. */
void hvd_stack_prepare(void)
{
    if (signal_number)
        return;
    void *library = dlopen("libunwind.so.8", RTLD_NOW | RTLD_LOCAL);
    bool is_whole = library;
#define FIND(name, ...) is_whole = is_whole && (unwind.name = dlsym(library, HVD_UNWIND_PREFIX #name));
    HVD_UNWIND_FUNCTIONS(FIND)
    if (!is_whole)
        unwind.step = NULL;
    struct sigaction present;
    for (int number = SIGRTMAX - 3; !signal_number && number > SIGRTMIN; number--)
        if (sigaction(number, NULL, &present) == 0 && present.sa_handler == SIG_DFL)
            signal_number = number;
    if (signal_number) {
        take_signal(NULL);
        prepare_python();
    }
    dlerror();
}

/* A running thread may be about to enter a blocking system call that we could not restart. So it gets its
 * signal from a timer on its CPU time, which the kernel fires on the way back to user code. Returns the
 * timer, or -1. Raw system calls are used: libc's timer_create may allocate, and pthread_getcpuclockid needs
 * a pthread_t. */
static int signal_when_running(pid_t thread)
{
    enum { THREAD_RUN_TIME = 6 };
    clockid_t clock = (clockid_t)(~(unsigned)thread << 3 | THREAD_RUN_TIME);
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = signal_number};
    event._sigev_un._tid = thread;
    int timer = -1;
    if (syscall(SYS_timer_create, clock, &event, &timer) != 0)
        return -1;
    syscall(SYS_timer_settime, timer, 0, &(struct itimerspec){.it_value = {0, HVD_MICROSECOND}}, NULL);
    return timer;
}

static void await_stacks(pid_t thread)
{
    int timer = -1;
    bool is_sent = false;
    for (int64_t deadline = hvd_now() + TIMEOUT; !is_taken && hvd_now() < deadline;) {
        HvdSystemCall call = hvd_system_call_of(thread);
        if (!is_sent && call.is_running && timer < 0)
            timer = signal_when_running(thread);
        if (!is_sent && is_wanted && (!call.is_running || timer < 0) && hvd_system_call_can_resume(&call)) {
            blocked_in = call;
            is_sent = tgkill(getpid(), thread, signal_number) == 0;
        }
        nanosleep(&(struct timespec){0, HVD_MILLISECOND}, NULL);
    }
    if (timer >= 0)
        syscall(SYS_timer_delete, timer);
}

static bool capture(pid_t thread)
{
    struct sigaction present;
    /* The program may have installed its own handler for the signal in the meantime. */
    if (!signal_number || sigaction(signal_number, NULL, &present) != 0 || present.sa_sigaction != on_signal)
        return false;
    if (python_file >= 0 && ftruncate(python_file, 0) == 0)
        lseek(python_file, 0, SEEK_SET);
    thread = thread && tgkill(getpid(), thread, 0) == 0 ? thread : getpid();
    is_taken = false;
    is_wanted = true;
    await_stacks(thread);
    is_wanted = false;
    return is_taken;
}

static bool is_allocator(const char *function)
{
    return strstr(function, "alloc") || strstr(function, "free") || strstr(function, "memalign");
}

static bool is_interpreter(const HvdCode *code)
{
    return !strncmp(code->file, "python", 6) || !strncmp(code->file, "libpython", 9);
}

/* Formats the native stack. If Python's stack follows, consecutive interpreter frames are shown as one. */
static char *put_native(char *end, bool has_python)
{
    static HvdCode codes[MOST_FRAMES];
    bool has_cxx = false, may_allocate = true;
    for (int i = 0; i < frame_count; i++) {
        hvd_symbolize(frames[i] - (i > 0), &codes[i]); /* a return address may be past its function's end */
        has_cxx |= !strncmp(codes[i].function, "_Z", 2);
        may_allocate &= !is_allocator(codes[i].function) && !strstr(codes[i].file, "ld-linux");
    }
    char *(*demangle)(const char *, char *, size_t *, int *) =
        has_cxx && may_allocate ? hvd_symbol_find("__cxa_demangle") : NULL;
    for (const HvdCode *code = codes; code < codes + frame_count; code++) {
        if (has_python && code > codes && is_interpreter(code) && is_interpreter(code - 1))
            continue;
        char *plain =
            demangle && !strncmp(code->function, "_Z", 2) ? demangle(code->function, NULL, NULL, NULL) : NULL;
        end += sprintf(end, "    %.160s (%.60s+0x%zx)\n", plain ? plain : code->function, code->file,
                       (size_t)code->offset);
        if (plain)
            free(plain);
    }
    return end;
}

void hvd_stack_print(pid_t thread, const char *heading)
{
    static char text[MOST_FRAMES * 256 + PYTHON_BYTES + 256];
    if (!capture(thread)) {
        hvd_log(HVD_WARNING, "%s, and its thread takes no signal, so where it is cannot be shown", heading);
        return;
    }
    char *end = unwind.step ? put_native(text, python_handler)
                            : stpcpy(text, "    (install libunwind8 to see the native stack)\n");
    char *python = stpcpy(end, "  Python's ");
    ssize_t bytes = python_handler ? pread(python_file, python, PYTHON_BYTES, 0) : 0;
    if (bytes > 0) {
        if (*python == 'S')
            *python = 's';
        end = python + bytes;
        end[-1] = '\n';
    }
    *end = '\0';
    hvd_log_block(HVD_WARNING, text, "%s. It is in:", heading);
}
