/* gloo::allreduce. Failures leave it as C++ exceptions, which c10d hands to the program as it does Gloo's. */
#include "intercept/gloo/internal.h"
#include "shim/base/clock.h"
#include "shim/base/log.h"
#include "shim/base/symbol.h"
#include "shim/kernel/kernel.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define LONGEST_TIMEOUT_MS (INT64_MAX / HVD_MILLISECOND)

static void pass(const GlooOptions *options, const HvdGlooGroup *group, HvdPassReason reason)
{
    int64_t start = group->config.intercept_gloo == HVD_INTERCEPT_WATCH ? hvd_now() : 0;
    hvd_session_passed(reason);
    hvd_gloo_real_allreduce(options);
    if (start)
        hvd_session.report.watched_time += hvd_now() - start;
}

static _Noreturn void fail(HvdGlooGroup *group)
{
    group->state = HVD_GLOO_BROKEN;
    hvd_gloo_group_release(group); /* which the peers see, as they would a closed socket */
    hvd_throw("_ZTIN4gloo11IoExceptionE", group->failure);
}

/* Programs and their users know Gloo's failures by these words. */
static void describe_failure(HvdGlooGroup *group)
{
    const HvdFailure *failure = hvd_group_failure(group->group);
    char lead[64] = "";
    if (failure->cause == HVD_CAUSE_TIMEOUT)
        snprintf(lead, sizeof lead, "Timed out waiting %" PRId64 "ms: ", group->call->timeout_ms);
    else if (failure->cause == HVD_CAUSE_GONE)
        snprintf(lead, sizeof lead, "Connection closed by peer: ");
    snprintf(group->failure, sizeof group->failure, "[hvdshim] %s%s", lead,
             failure->cause ? failure->text : "the ranks disagree on an allreduce; see the message above");
}

/* A call may bring several tensors. All are reduced, and all get the result. */
static void combine_own(const GlooOptions *options, const HvdTensor *tensor, void *into)
{
    GlooBuffer **buffers = options->outputs.begin;
    if (into != buffers[0]->data)
        memcpy(into, buffers[0]->data, buffers[0]->bytes);
    while (++buffers != options->outputs.end)
        hvd_kernel_reduce(
            &hvd_kernels_portable, tensor->type, tensor->op,
            &(HvdReduction){into, NULL, (const void *[]){into, (*buffers)->data}, 2, tensor->count});
}

static void route(HvdGlooGroup *group, HvdTensor *tensor)
{
    const GlooOptions *options = group->call;
    hvd_group_set_timeout(group->group,
                          MIN(MAX(options->timeout_ms, 0), LONGEST_TIMEOUT_MS) * HVD_MILLISECOND);
    if (hvd_allreduce(group->group, tensor) != HVD_OK) {
        describe_failure(group);
        fail(group);
    }
    for (GlooBuffer **buffer = (GlooBuffer **)options->outputs.begin + 1; buffer != options->outputs.end;
         buffer++)
        memcpy((*buffer)->data, tensor->output, hvd_tensor_bytes(tensor));
    hvd_session_routed(hvd_tensor_bytes(tensor));
}

static void free_copy(void **copy)
{
    free(*copy);
}

/* Gloo runs it, which shows that every rank has passed the point where it would sign, even if the group
 * connects lazily. The engine then runs it again, so that its rounding is that of all later calls. */
static void run_first(HvdGlooGroup *group, HvdTensor *tensor)
{
    group->state = HVD_GLOO_BROKEN; /* unless this gets to its end */
    snprintf(group->failure, sizeof group->failure, "[hvdshim] the group's first allreduce has failed");
    HVD_FINALLY(free_copy) void *copy = hvd_allocate(1, hvd_tensor_bytes(tensor));
    if (!copy)
        fail(group);
    combine_own(group->call, tensor, copy);
    hvd_gloo_real_allreduce(group->call);
    hvd_gloo_group_form(group);
    tensor->input = copy;
    if (group->state == HVD_GLOO_BROKEN)
        fail(group);
    if (group->state == HVD_GLOO_ROUTED)
        route(group, tensor);
    else
        hvd_session_passed(group->reason);
}

/* Returns false, and the reason, for a call that is Gloo's. */
static bool serve(HvdGlooGroup *group, const GlooOptions *options, HvdPassReason *reason)
{
    if (group->state == HVD_GLOO_NEW && !hvd_gloo_options_fit(options))
        hvd_gloo_group_decline(group, HVD_PASS_LIBRARY);
    *reason = group->state == HVD_GLOO_PASSING ? group->reason
              : options->count                 ? HVD_PASS_TYPE
                                               : HVD_PASS_EMPTY;
    if (group->state == HVD_GLOO_PASSING || !options->count)
        return false;
    if (group->state == HVD_GLOO_BROKEN)
        fail(group);
    void *data = (*(GlooBuffer **)options->outputs.begin)->data;
    HvdTensor tensor = {.input = data, .output = data, .count = options->count};
    if (!hvd_gloo_identify(options, &tensor))
        return false;
    group->call = options;
    if (group->state == HVD_GLOO_NEW) {
        run_first(group, &tensor);
    } else {
        combine_own(options, &tensor, data);
        route(group, &tensor);
    }
    return true;
}

HVD_EXPORT void hvd_gloo_allreduce(const GlooOptions *options) __asm__(HVD_GLOO_ALLREDUCE);

void hvd_gloo_allreduce(const GlooOptions *options)
{
    HVD_FINALLY(hvd_gloo_turn_end) HvdGlooGroup *turn = hvd_gloo_turn_take();
    HvdGlooGroup *group = turn;
    HvdPassReason reason;
    if (!group) {
        /* Another library may have a Gloo of its own. */
        void (*real)(const GlooOptions *) =
            hvd_symbol_for_caller(__builtin_return_address(0), HVD_GLOO_ALLREDUCE);
        (real ? real : hvd_gloo_real_allreduce)(options);
    } else if (!serve(group, options, &reason)) {
        hvd_gloo_turn_end(&turn); /* Gloo's own calls may overlap */
        pass(options, group, reason);
    }
}
