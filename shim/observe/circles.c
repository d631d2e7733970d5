/* The lists of circles and ledgers. Callers add at the front, and only the watch's thread removes. */
#include "shim/base/digest.h"
#include "shim/base/thread.h"
#include "shim/base/version.h"
#include "shim/observe/internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

HvdWatch hvd_watch;

static pthread_mutex_t callers = PTHREAD_MUTEX_INITIALIZER;

/* A forked child has no thread, and may become a rank of its own. */
static void forget(void)
{
    pthread_mutex_init(&callers, NULL);
    for (HvdCircle *circle = hvd_watch.circles; circle; circle = circle->next)
        close(circle->post.listener);
    hvd_watch = (HvdWatch){0};
    hvd_tracing = hvd_times.timed = false;
}

HvdAddress hvd_address_here(int id)
{
    struct utsname names;
    struct stat space = {0};
    stat("/proc/self/ns/net", &space);
    HvdAddress address = {id, "", hvd_mix(hvd_identity_host(), space.st_ino)};
    uname(&names);
    snprintf(address.host, sizeof address.host, "%.63s", names.nodename);
    return address;
}

void hvd_watch_plan(HvdWatchPlan plan)
{
    static atomic_flag knows_forks = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&knows_forks))
        pthread_atfork(NULL, NULL, forget);
    if (hvd_watch.job)
        return;
    hvd_watch.plan = plan;
    hvd_watch.address = hvd_address_here(plan.job.rank);
}

static bool wants_times(void)
{
    const HvdConfig *config = hvd_watch.plan.config;
    return hvd_watch.plan.timeline || (config->report_file[0] && config->report_times) ||
           config->log_level <= HVD_INFO || (config->log_summary && config->job_mode == HVD_MODE_DISTRIBUTE);
}

static bool has_duties(void)
{
    const HvdConfig *config = hvd_watch.plan.config;
    return config && (config->stall_warn_after || config->stall_abort_after ||
                      config->guard_calls == HVD_GUARD_ON || wants_times());
}

static void become_job(HvdCircle *circle)
{
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    hvd_watch.started = hvd_now();
    hvd_watch.clock_offset = wall.tv_sec * HVD_SECOND + wall.tv_nsec - hvd_watch.started;
    hvd_times.timed = wants_times();
    if (hvd_watch.plan.timeline)
        hvd_trace_start();
    circle->holders++;
    hvd_watch.job = circle;
}

HvdCircle *hvd_circle_open(HvdCirclePlan plan)
{
    const HvdWatchPlan *own = &hvd_watch.plan;
    HvdCircle *circle = has_duties() && plan.place.size > 1 ? hvd_allocate(1, sizeof *circle) : NULL;
    if (!circle)
        return NULL;
    char parent[PATH_MAX];
    const char *pattern = own->config->stall_shared_dir[0] ? own->config->stall_shared_dir : ".";
    bool has_parent = !plan.on_one_host && hvd_identity_expand_path(own->job, pattern, parent, sizeof parent);
    circle->plan = plan;
    circle->holders = 1;
    hvd_post_open(&circle->post, plan.key, plan.place.rank, has_parent ? parent : NULL);
    pthread_mutex_lock(&callers);
    if (!hvd_watch.job && plan.place.size == own->job.size && plan.place.rank == own->job.rank)
        become_job(circle);
    circle->next = hvd_watch.circles;
    while (!atomic_compare_exchange_weak(&hvd_watch.circles, &circle->next, circle))
        continue;
    hvd_watch_start();
    pthread_mutex_unlock(&callers);
    return circle;
}

void hvd_circle_close(HvdCircle *circle)
{
    if (circle)
        circle->holders--;
}

void hvd_circle_introduce(HvdCircle *circle, const HvdAddress *first, size_t stride)
{
    size_t count = circle && !circle->addresses ? (size_t)circle->plan.place.size : 0;
    HvdAddress *copy = count ? hvd_allocate(count, sizeof *copy) : NULL;
    for (size_t rank = 0; copy && rank < count; rank++)
        memcpy(&copy[rank], (const char *)first + rank * stride, sizeof *copy);
    if (copy)
        circle->addresses = copy;
}

void hvd_circle_use_mpi(HvdCircle *circle)
{
    if (circle)
        circle->post.by_mpi = true;
}

/* Rank 0 reads its clock for a round after this rank has entered the one before, and before it leaves this
 * one. */
void hvd_circle_align_clocks(HvdCircle *circle, int size, void (*gather)(void *, int64_t, int64_t *),
                             void *context)
{
    enum { ROUNDS = 12 };
    int64_t *all = hvd_allocate((size_t)size, sizeof *all);
    int64_t least = INT64_MIN, most = INT64_MAX, entered = 0;
    for (int round = 0; all && round < ROUNDS; round++) {
        int64_t now = hvd_now();
        gather(context, now + hvd_watch.clock_offset, all);
        least = MAX(least, all[0] - hvd_now());
        most = round ? MIN(most, all[0] - entered) : most;
        entered = now;
    }
    if (all && circle && circle == hvd_watch.job && !hvd_circle_is_near(circle, 0))
        hvd_watch.clock_offset = least + (most - least) / 2;
    free(all);
}

static uint64_t key_for(HvdCircle *circle, const int *members, int size)
{
    uint64_t digest = hvd_digest(0, members, (size_t)size * sizeof *members);
    pthread_mutex_lock(&callers);
    HvdKin *kin = circle->kin;
    while (kin && kin->members != digest)
        kin = kin->next;
    if (!kin && (kin = hvd_allocate(1, sizeof *kin))) {
        *kin = (HvdKin){circle->kin, digest, 0};
        circle->kin = kin;
    }
    uint64_t key = hvd_mix(digest, kin ? kin->ledgers++ : 0);
    pthread_mutex_unlock(&callers);
    return key;
}

HvdLedger *hvd_watch_ledger(HvdCircle *circle, HvdLedgerPlan plan)
{
    plan.size = plan.members || !circle ? plan.size : circle->plan.place.size;
    HvdAccount *account =
        circle && plan.size > 1 ? hvd_allocate(1, sizeof *account + (size_t)plan.size * sizeof(int)) : NULL;
    if (!account)
        return NULL;
    for (int place = 0; place < plan.size; place++) {
        account->members[place] = plan.members ? plan.members[place] : place;
        if (account->members[place] == circle->plan.place.rank)
            account->place = place;
    }
    account->plan = plan;
    account->circle = circle;
    account->key = key_for(circle, account->members, plan.size);
    account->ledger.holders = 1;
    circle->holders++;
    account->next = hvd_watch.accounts;
    while (!atomic_compare_exchange_weak(&hvd_watch.accounts, &account->next, account))
        continue;
    return &account->ledger;
}

void hvd_watch_caller(HvdLedger *ledger)
{
    static HVD_TLS pid_t thread;
    static _Atomic int threads;
    if (!thread) {
        thread = gettid();
        hvd_watch.has_several_callers |= threads++ > 0;
    }
    if (ledger)
        atomic_store_explicit(&ledger->thread, thread, memory_order_relaxed);
}

HvdAccount *hvd_account_find(const HvdCircle *circle, uint64_t key)
{
    HvdAccount *account = hvd_watch.accounts;
    while (account && (account->circle != circle || account->key != key))
        account = account->next;
    return account;
}

/* The first of each list is left until a caller has put another before it. */
void hvd_circles_sweep(void)
{
    for (HvdAccount *before = hvd_watch.accounts, *account; before && (account = before->next);) {
        if (account->ledger.holders || hvd_inquiry_concerns(account)) {
            before = account;
            continue;
        }
        before->next = account->next;
        account->circle->holders--;
        free(account);
    }
    for (HvdCircle *before = hvd_watch.circles, *circle; before && (circle = before->next);) {
        if (circle->holders) {
            before = circle;
            continue;
        }
        before->next = circle->next;
        hvd_post_close(&circle->post, 0);
        for (HvdKin *kin; (kin = circle->kin); free(kin))
            circle->kin = kin->next;
        free(circle->addresses);
        free(circle);
    }
}

bool hvd_circle_is_near(const HvdCircle *circle, int rank)
{
    const HvdAddress *addresses = circle->addresses;
    return addresses ? addresses[rank].network == hvd_watch.address.network : circle->plan.on_one_host;
}

HvdDelivery hvd_circle_send(HvdCircle *circle, int to, HvdLetterKind kind, const void *body, size_t bytes,
                            pid_t *pid)
{
    static HvdLetter letter;
    letter.protocol = HVD_PROTOCOL;
    letter.kind = kind;
    letter.from = circle->plan.place.rank;
    letter.bytes = (uint32_t)bytes;
    if (bytes)
        memcpy(letter.body, body, bytes);
    bytes += offsetof(HvdLetter, body);
    HvdDelivery delivery = hvd_post_send_near(&circle->post, to, &letter, bytes, pid ? pid : &(pid_t){0});
    return delivery == HVD_POST_NOBODY && pid && !hvd_circle_is_near(circle, to)
               ? hvd_post_send_far(&circle->post, to, &letter, bytes)
               : delivery;
}
