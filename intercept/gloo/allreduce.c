/* Wraps gloo::allreduce. Failures are thrown as C++ exceptions, which c10d reports like Gloo's own. */
#include "intercept/gloo/internal.h"
#include "shim/base/clock.h"
#include "shim/base/log.h"
#include "shim/base/symbol.h"
#include "shim/kernel/kernel.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define DISAGREEMENT "the ranks disagree on an allreduce; see the message above"
#define LONGEST_TIMEOUT_MS (INT64_MAX / HVD_MILLISECOND)

static _Noreturn void fail(HvdGlooGroup *group)
{
    if (group->group)
        hvd_group_abandon(group->group);
    hvd_gloo_group_release(group);
    if (atomic_exchange(&group->state, HVD_GLOO_BROKEN) != HVD_GLOO_BROKEN)
        hvd_gloo_group_disconnect(group);
    hvd_throw("_ZTIN4gloo11IoExceptionE", group->failure);
}

/* Uses Gloo's wording, by which programs and their users recognise these failures. */
static void describe_failure(HvdGlooGroup *group)
{
    const HvdFailure *failure = hvd_group_failure(group->group);
    char lead[64] = "";
    if (failure->cause == HVD_CAUSE_TIMEOUT)
        snprintf(lead, sizeof lead, "Timed out waiting %" PRId64 "ms: ", group->call->timeout_ms);
    else if (failure->cause == HVD_CAUSE_GONE)
        snprintf(lead, sizeof lead, "Connection closed by peer: ");
    snprintf(group->failure, sizeof group->failure, "[hvdshim] %s%s", lead,
             failure->cause ? failure->text : DISAGREEMENT);
}

/* A call may bring several tensors. All are reduced, and all get the result. */
static void combine_own(const GlooOptions *options, const HvdTensor *tensor)
{
    GlooBuffer **buffers = options->outputs.begin;
    void *into = tensor->output;
    while (++buffers != options->outputs.end)
        hvd_kernel_reduce(&hvd_kernels_portable, tensor->type, tensor->op,
                          &(HvdReduction){into, NULL, (const void *[]){into, (*buffers)->data}, 2,
                                          tensor->count, tensor->rounding});
}

static void route(HvdGlooGroup *group, HvdTensor *tensor)
{
    const GlooOptions *options = group->call;
    hvd_group_set_timeout(group->group,
                          MIN(MAX(options->timeout_ms, 0), LONGEST_TIMEOUT_MS) * HVD_MILLISECOND);
    if (hvd_group_check(group->group) != HVD_OK || hvd_allreduce(group->group, tensor) != HVD_OK) {
        describe_failure(group);
        fail(group);
    }
    for (GlooBuffer **buffer = (GlooBuffer **)options->outputs.begin + 1; buffer != options->outputs.end;
         buffer++)
        memcpy((*buffer)->data, tensor->output, hvd_tensor_bytes(tensor));
    hvd_session_routed(1, hvd_tensor_bytes(tensor));
}

/* The entry has a count of 0 if the call is empty, or its options cannot be read. */
static HvdCallEntry describe(const HvdGlooGroup *group, const GlooOptions *options)
{
    bool matters = group->state != HVD_GLOO_PASSING || group->call_log || group->compares || hvd_times.timed;
    return matters && hvd_gloo_options_fit(options) ? hvd_gloo_identify(options) : (HvdCallEntry){0};
}

typedef struct {
    HvdCallEntry entry;
    int64_t id;
} Claim;

static void compare(const HvdGlooGroup *group, const GlooOptions *options, HvdCallEntry entry)
{
    HVD_FINALLY(hvd_free_variable) Claim *claims = hvd_allocate((size_t)group->identity.size, sizeof *claims);
    if (!claims)
        hvd_throw("_ZTISt13runtime_error", "[hvdshim] out of memory");
    hvd_gloo_gather(options, group->identity, &(Claim){entry, group->id}, claims, sizeof *claims);
    for (int rank = 0; rank < group->identity.size; rank++) {
        if (hvd_entries_differ(entry, claims[rank].entry)) {
            hvd_watchdog_mismatch(entry, claims[rank].entry, (int)claims[rank].id);
            hvd_throw("_ZTIN4gloo11IoExceptionE", "[hvdshim] " DISAGREEMENT);
        }
    }
}

/* Routes the call. Returns false, and sets `reason`, if the call must go to Gloo instead. */
static bool serve(HvdGlooGroup *group, const GlooOptions *options, HvdCallEntry entry, HvdTrack track,
                  HvdPassReason *reason)
{
    if (group->state == HVD_GLOO_NEW && !hvd_gloo_options_fit(options))
        hvd_gloo_group_decline(group, HVD_PASS_LIBRARY);
    group->call = options;
    if (group->state == HVD_GLOO_NEW && options->count)
        hvd_gloo_group_form(group);
    *reason = group->state == HVD_GLOO_PASSING                      ? group->reason
              : group->config.intercept_gloo != HVD_INTERCEPT_ROUTE ? HVD_PASS_SETTING
              : options->count                                      ? HVD_PASS_TYPE
                                                                    : HVD_PASS_EMPTY;
    if (group->state == HVD_GLOO_PASSING || !options->count)
        return false;
    if (group->state == HVD_GLOO_BROKEN)
        fail(group);
    if (!entry.count || entry.type == HVD_OTHER_TYPE)
        return false;
    void *data = (*(GlooBuffer **)options->outputs.begin)->data;
    HvdTensor tensor = {.input = data,
                        .output = data,
                        .count = entry.count,
                        .type = entry.type,
                        .op = entry.op,
                        .track = track,
                        .rounding = hvd_kernel_rounding()};
    combine_own(options, &tensor);
    route(group, &tensor);
    return true;
}

HVD_EXPORT void hvd_gloo_allreduce(const GlooOptions *options) __asm__(HVD_GLOO_ALLREDUCE);

void hvd_gloo_allreduce(const GlooOptions *options)
{
    HVD_FINALLY(hvd_gloo_turn_end) HvdGlooGroup *turn = hvd_gloo_turn_take();
    HvdGlooGroup *group = turn;
    if (!group) {
        /* Another library may have a Gloo of its own. */
        static void *_Atomic cache;
        ((void (*)(const GlooOptions *))hvd_symbol_for_caller(__builtin_return_address(0), HVD_GLOO_ALLREDUCE,
                                                              &cache))(options);
        return;
    }
    HvdPassReason reason;
    HvdCallEntry entry = describe(group, options);
    HVD_FINALLY(hvd_call_log_leave)
    HvdCallScope scope = hvd_call_log_enter(entry.count ? group->call_log : NULL, entry, HVD_PHASE_NEGOTIATE);
    if (serve(group, options, entry, scope.track, &reason))
        return;
    bool compares = group->compares && entry.count;
    hvd_gloo_turn_end(&turn); /* Gloo's own calls may overlap */
    if (compares)
        compare(group, options, entry);
    hvd_trace(scope.track, HVD_PHASE_ALLREDUCE, hvd_entry_bytes(entry));
    int64_t start = group->config.intercept_gloo == HVD_INTERCEPT_WATCH ? hvd_now() : 0;
    hvd_session_passed(reason);
    hvd_gloo_real_allreduce(options);
    if (start)
        hvd_session_add_watched_time(hvd_now() - start);
}
