/* Makes a compiled program a rank, and handles its exit. In other processes the hooks pass calls on. */
#include "intercept/libtorch/sharded/sharded.h"
#include "shim/base/env.h"
#include "shim/base/log.h"
#include "shim/base/prefault_hook.h"
#include "shim/base/thread.h"
#include "shim/distribute/elastic/pause.h"
#include "shim/lifecycle/session.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

HvdTrainer hvd_trainer;

static _Atomic enum { UNDECIDED, IN_PYTHON, CHILD, RANK } role;
static _Atomic bool is_whole; /* the ranks have stopped dividing the work */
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
    hvd_distribute_refuse(why);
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
        hvd_distribute_warn(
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
        hvd_distribute_refuse(NULL);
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
    hvd_pages_fill = NULL; /* its lock may be held by a thread that the fork left behind */
}

static void check_library(void)
{
    const char *problem = hvd_torch_examine();
    bool shards = hvd_policy_shards();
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
    int cores = hvd_env_number("OMP_NUM_THREADS");
    if (cores > 0 && hvd_torch.threads() > cores)
        hvd_torch.set_threads(cores);
    hvd_random_start();
    pthread_atfork(NULL, NULL, become_child);
    hvd_torch_leave_first();
    terminate = hvd_torch.set_terminate(on_terminate);
    is_whole = hvd_whole_from_the_start();
    role = RANK;
}

bool hvd_torch_attached(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (role == UNDECIDED && hvd_rank_context.job.size && !is_hidden)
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
    return hvd_torch_attached() && !is_hidden && hvd_torch_is_main_thread() && !is_whole;
}

bool hvd_torch_may_divide(void)
{
    UNSEEN;
    if (!is_whole && !hvd_trainer.in_backward && hvd_ok(hvd_whole_decide())) {
        hvd_sharded_gather_all(); /* while all ranks still hold the same sharded tensors */
        is_whole = true;
    }
    return !is_whole;
}

bool hvd_torch_must_follow(void)
{
    bool follows = hvd_torch_follows() && hvd_torch_may_divide();
    if (follows)
        hvd_dispatch_watch();
    if (follows || role < CHILD || is_hidden)
        return follows;
    if (is_whole && role == RANK) {
        hvd_ok(hvd_whole_decide()); /* it logs the reason, if that has not been done */
        return false;
    }
    hvd_ok(role == RANK ? hvd_whole_request_for_thread() : hvd_whole_request_for_child());
    if (role == RANK && hvd_known.count)
        hvd_whole_await();
    return false;
}
