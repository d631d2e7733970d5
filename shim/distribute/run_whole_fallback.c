/* The fallback for a program that cannot be divided: the ranks stop exchanging, and each runs the rest of the
 * program whole. Rank 0 then takes nothing from the others, so it computes what one process would.
 *
 * The cause, such as a second thread that trains, reaches each rank at a different point of its step. So the
 * adapter asks before it divides anything, and the ranks switch at the first such point that none has
 * passed. */
#include "shim/base/clock.h"
#include "shim/base/env.h"
#include "shim/distribute/elastic/interrupt.h"
#include "shim/distribute/files/files.h"
#include "shim/distribute/internal.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define REQUEST_FILE "hvdshim-whole"
#define TIME_TO_END_A_STEP (2 * HVD_SECOND)

typedef struct {
    _Atomic bool is_made, is_explained;
    bool is_forbidden; /* the settings ask for other arithmetic than one process's */
} Request;

/* The rank shares the request with its children, which may train on its memory or hand it their results. */
static Request unshared, *_Atomic request;
static _Atomic bool is_whole, has_intruder;
/* The calls of hvd_whole_decide since the last consistency check that all ranks made. */
static uint64_t decisions;

static Request *map(int file)
{
    Request *mapped = mmap(NULL, sizeof *mapped, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return mapped == MAP_FAILED ? &unshared : mapped;
}

void hvd_whole_start(bool can_meet)
{
    int file = memfd_create(REQUEST_FILE, MFD_CLOEXEC);
    request = file >= 0 && ftruncate(file, sizeof(Request)) == 0 ? map(file) : &unshared;
    request->is_forbidden = !hvd_policy_shards() || hvd_policy.sums_ranks ||
                            hvd_connection->config->optimizer_lr_scale != HVD_FACTOR_ONE;
    hvd_env_set(HVD_WHOLE_VARIABLE, "/proc/%d/fd/%d", getpid(), file);
    is_whole = !can_meet;
}

/* Maps the rank's request in a child. The link is checked first, because the rank may have ended and another
 * process may have its id. */
static Request *find_request(void)
{
    const char *path = hvd_env(HVD_WHOLE_VARIABLE);
    char target[64] = "";
    bool in_view = hvd_files_enter();
    bool is_ours = path && readlink(path, target, sizeof target - 1) > 0 && strstr(target, REQUEST_FILE);
    int file = is_ours ? open(path, O_RDWR | O_CLOEXEC) : -1;
    Request *found = map(file);
    if (file >= 0)
        close(file);
    if (in_view)
        hvd_files_leave();
    return found;
}

int hvd_whole_request(const char *why)
{
    if (!request)
        request = find_request();
    if (request->is_forbidden) {
        char text[512];
        snprintf(text, sizeof text,
                 "%s, which cannot be followed. It runs whole with the defaults for partition in [data], and "
                 "for op and lr_scale in [optimizer]",
                 why);
        return hvd_distribute_refuse(text);
    }
    request->is_made = true;
    if (!atomic_exchange(&request->is_explained, true) && !hvd_rank_context.job.rank &&
        hvd_rank_context.job.size > 1)
        hvd_log(HVD_WARNING, "every rank does all the work from here on, so none is gained: %s", why);
    return 0;
}

int hvd_whole_request_for_thread(void)
{
    return hvd_whole_request("the program trains in a thread that runs beside the main one");
}

int hvd_whole_request_for_child(void)
{
    return hvd_whole_request("the program trains in a child process");
}

int hvd_whole_is_requested(void)
{
    return request && request->is_made;
}

void hvd_whole_await(void)
{
    for (int64_t start = hvd_now(); !is_whole && !has_intruder && hvd_now() - start < TIME_TO_END_A_STEP;)
        nanosleep(&(struct timespec){0, HVD_MILLISECOND}, NULL);
    has_intruder = !is_whole;
}

int hvd_whole_check_pass(void)
{
    return has_intruder ? hvd_distribute_refuse(
                              "another thread has begun to train a model of the main thread's in the "
                              "middle of a step that the ranks divide")
                        : 0;
}

void hvd_whole_listen(bool any_optional)
{
    if (!any_optional)
        decisions = 0;
    HVD_EACH_CALL (call)
        if (call->kind == HVD_SYNC_WHOLE)
            request->is_made = true;
}

typedef enum { ALL_HERE, SOME_BEHIND, SOME_AHEAD } Standing;

/* Where the other ranks are, relative to this rank's decision point. A rank at the end of the program needs
 * nothing more, and is left out. */
static Standing find_standing(void)
{
    Standing standing = ALL_HERE;
    HVD_EACH_CALL (call) {
        bool asks = call->kind == HVD_SYNC_WHOLE;
        if (!hvd_call_is_optional(call) || (asks && call->digest > decisions))
            return SOME_AHEAD;
        if (!asks || call->digest < decisions)
            standing = SOME_BEHIND;
    }
    return standing;
}

int hvd_whole_from_the_start(void)
{
    return is_whole;
}

int hvd_whole_decide(void)
{
    if (is_whole && !hvd_whole_is_requested() &&
        hvd_whole_request("between hosts, only a wrapper's first program is divided") < 0)
        return -1;
    Standing standing = hvd_whole_is_requested() && !hvd_interrupted() ? SOME_BEHIND : SOME_AHEAD;
    while (!is_whole && standing == SOME_BEHIND) {
        if (hvd_sync_gather((HvdSyncRecord){.kind = HVD_SYNC_WHOLE, .digest = decisions}) < 0)
            return -1;
        standing = find_standing();
        if (standing == ALL_HERE) {
            hvd_files_keep_own(); /* each rank may now save a model of its own, and must get that back */
            is_whole = true;
        }
    }
    decisions++;
    return is_whole;
}
