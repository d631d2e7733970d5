/* When a compiled program becomes a rank, and how it ends. In any other process the hooks only pass calls on.
 */
#include "intercept/libtorch/sharded.h"
#include "shim/base/log.h"
#include "shim/base/pages.h"
#include "shim/base/thread.h"
#include "shim/base/variable.h"
#include "shim/lifecycle/session.h"
#include "shim/replica/pause.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

HvdTrainer hvd_trainer;

static _Atomic enum { UNDECIDED, IN_PYTHON, CHILD, RANK } role;
static HVD_TLS bool is_hidden;
static HVD_TLS enum { UNKNOWN_THREAD, MAIN_THREAD, OTHER_THREAD } thread;

static _Noreturn void end(void)
{
    fflush(NULL);
    hvd_pause_hold();
    _exit(EXIT_FAILURE);
}

int64_t hvd_ok(int64_t result)
{
    if (result < 0)
        end();
    return result;
}

void hvd_torch_refuse(const char *why)
{
    hvd_replica_refuse(why);
    end();
}

void *hvd_torch_grow(void *array, size_t count, size_t item_bytes)
{
    if (!(array = reallocarray(array, count + 1, item_bytes)))
        hvd_torch_refuse("out of memory");
    return array;
}

bool hvd_torch_hide(bool hidden)
{
    bool before = is_hidden;
    is_hidden = hidden;
    return before;
}

void hvd_torch_hide_again(const bool *hidden)
{
    is_hidden = *hidden;
}

static void explain_failure(void)
{
    if (role == RANK && hvd_trainer.has_divided && !hvd_training.divided_passes &&
        hvd_policy.partition == HVD_PARTITION_SLICE)
        hvd_replica_warn(
            "the program has failed in the first step on a slice of the batch. If it takes the batch's size "
            "from a constant, use x.size(0), or set partition = alternate in [data]");
}

static void (*terminate)(void);

static void on_terminate(void)
{
    explain_failure();
    if (terminate)
        terminate();
    abort();
}

static void leave(int status, void *context)
{
    (void)context;
    if (role != RANK)
        return;
    UNSEEN;
    if (status || hvd_trainer.in_backward || gettid() != getpid())
        hvd_replica_refuse(NULL);
    if (status)
        explain_failure();
    else
        hvd_samplers_check_used();
    if (!status && !hvd_trainer.in_backward && gettid() == getpid() && !hvd_shards_are_interrupted())
        hvd_sharded_gather_all(); /* for the destructors of the program's globals */
    hvd_ok(hvd_session_resign(status || gettid() != getpid() ? 0 : hvd_weights_digest()));
    role = CHILD;
}

void hvd_torch_leave_first(void)
{
    on_exit(leave, NULL);
}

static void become_child(void)
{
    role = CHILD;
    hvd_pages_fill = NULL; /* its lock may be that of a thread which is gone */
}

static void check_library(void)
{
    const char *problem = hvd_torch_examine();
    bool shards = hvd_policy.partition == HVD_PARTITION_SLICE && !hvd_policy.adasum;
    if (!problem && shards)
        problem = hvd_dispatch_start();
    hvd_trainer.shards = shards;
    if (!problem)
        return;
    Dl_info library = {.dli_fname = "this libtorch"};
    dladdr(hvd_symbol_next("_ZN2at6detail22getDefaultCPUGeneratorEv"), &library);
    hvd_log(HVD_FATAL,
            "cannot distribute a program that uses %s: %s. libtorch 2.1 and 2.16 are known to work",
            library.dli_fname, problem);
    end();
}

static void attach(void)
{
    int (*in_python)(void) = hvd_symbol_find("Py_IsInitialized");
    if (in_python && in_python()) {
        role = IN_PYTHON;
        return;
    }
    if (!hvd_ok(hvd_session_claim("libtorch"))) {
        role = CHILD;
        return;
    }
    UNSEEN;
    check_library();
    /* OpenMP has counted the cores before this rank got its share of them. */
    int cores = hvd_variable_number("OMP_NUM_THREADS");
    if (cores > 0 && hvd_torch.threads() > cores)
        hvd_torch.set_threads(cores);
    hvd_random_start();
    pthread_atfork(NULL, NULL, become_child);
    hvd_torch_leave_first();
    terminate = hvd_torch.set_terminate(on_terminate);
    role = RANK;
}

bool hvd_torch_attached(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (role == UNDECIDED && hvd_seat.job.size && !is_hidden)
        pthread_once(&once, attach);
    return role == RANK;
}

bool hvd_torch_is_main_thread(void)
{
    if (!thread)
        thread = gettid() == getpid() ? MAIN_THREAD : OTHER_THREAD;
    return thread == MAIN_THREAD;
}

bool hvd_torch_follows(void)
{
    return hvd_torch_attached() && !is_hidden && hvd_torch_is_main_thread();
}

bool hvd_torch_must_follow(void)
{
    bool follows = hvd_torch_follows();
    if (follows)
        hvd_dispatch_watch();
    if (!follows && role >= CHILD && !is_hidden)
        hvd_torch_refuse("the program trains in a child process or another thread, which cannot be followed; "
                         "only the main thread of the first process that uses libtorch is a rank");
    return follows;
}
