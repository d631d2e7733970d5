/* MPI_Allreduce and MPI_Iallreduce. Whether a call is routed depends only on what MPI requires to be equal on
 * all ranks, so they all decide alike. */
#include "intercept/mpi/internal.h"
#include "shim/base/clock.h"
#include "shim/base/log.h"

#include <stdlib.h>

typedef struct {
    HvdTensor tensor;
    MpiHandle request;
    HvdStaging staging;
    HvdLedger *ledger;
} Posted;

HVD_DECLARE_REAL(MPI_Allreduce);
HVD_DECLARE_REAL(MPI_Iallreduce);
HVD_DECLARE_REAL(MPI_Allreduce_c);
HVD_DECLARE_REAL(MPI_Iallreduce_c);

HVD_EXPORT int MPI_Allreduce(const void *, void *, int, MpiHandle, MpiHandle, MpiHandle);
HVD_EXPORT int MPI_Iallreduce(const void *, void *, int, MpiHandle, MpiHandle, MpiHandle, MpiHandle *);

/* MPI 4's forms, which match the others. A program that probes for them also finds ours where MPI has none,
 * so they are passed on only with a count that needs them. */
HVD_EXPORT int MPI_Allreduce_c(const void *, void *, int64_t, MpiHandle, MpiHandle, MpiHandle);
HVD_EXPORT int MPI_Iallreduce_c(const void *, void *, int64_t, MpiHandle, MpiHandle, MpiHandle, MpiHandle *);
#define PASS_ON(name, input, output, count, ...)                                        \
    ((count) == (int)(count) ? HVD_REAL(name)(input, output, (int)(count), __VA_ARGS__) \
                             : HVD_REAL(name##_c)(input, output, count, __VA_ARGS__))

typedef struct {
    HvdTensor tensor;
    HvdEntry entry;
    HvdMpiComm *record; /* NULL: the call is not even in a ledger */
    HvdPassReason why;  /* HVD_PASS_COUNT: it is routed */
} Call;

static HvdPassReason obstacle(const Call *call, bool is_valid)
{
    if (!hvd_session.engine)
        return hvd_mpi_job.idle_reason;
    if (call->tensor.done && !hvd_mpi_job.can_defer)
        return HVD_PASS_THREADS;
    if (call->entry.type == HVD_OTHER_TYPE)
        return HVD_PASS_TYPE;
    if (call->entry.op == HVD_OTHER_OP || !hvd_op_defined(call->entry.type, call->entry.op))
        return HVD_PASS_OPERATION;
    return !is_valid ? HVD_PASS_EMPTY : call->record ? HVD_PASS_COUNT : HVD_PASS_COMMUNICATOR;
}

static void admit(Call *call, int64_t count, MpiHandle type, MpiHandle op, MpiHandle comm)
{
    HvdTensor *tensor = &call->tensor;
    /* Apart from a count of 0 these are errors, and MPI's to report. */
    bool is_valid = count > 0 && tensor->input && tensor->output && tensor->output != hvd_mpi.in_place;
    if (hvd_mpi_job.follows) {
        call->entry = hvd_mpi_describe(count, type, op);
        call->record = is_valid ? hvd_mpi_comm(comm) : NULL;
    }
    if (call->record)
        hvd_watch_caller(call->record->ledger);
    call->why = obstacle(call, is_valid);
    tensor->count = call->entry.count;
    tensor->type = call->entry.type;
    tensor->op = call->entry.op;
    if (tensor->input == hvd_mpi.in_place)
        tensor->input = tensor->output;
}

static HvdPassReason route(Call *call, MpiHandle comm)
{
    HvdGroup *group = hvd_mpi_group(call->record, comm, true);
    HvdStaging staging = hvd_mpi_job.stages ? hvd_mpi_stage(&call->tensor) : (HvdStaging){0};
    HvdStatus status = hvd_allreduce(group, &call->tensor);
    if (staging.stage)
        hvd_mpi_unstage(staging, &call->tensor, status == HVD_OK);
    if (status == HVD_FAILED)
        hvd_mpi_abort();
    return status == HVD_OK ? HVD_PASS_COUNT : HVD_PASS_MEMORY;
}

static int allreduce(const void *input, void *output, int64_t count, MpiHandle type, MpiHandle op,
                     MpiHandle comm)
{
    Call call = {.tensor = {.input = input, .output = output}};
    admit(&call, count, type, op, comm);
    bool is_routed = call.why == HVD_PASS_COUNT;
    __attribute__((cleanup(hvd_ledger_leave))) HvdStub stub =
        hvd_ledger_enter(call.record ? call.record->ledger : NULL, call.entry,
                         is_routed || hvd_mpi_job.compares ? HVD_PHASE_NEGOTIATE : HVD_PHASE_ALLREDUCE);
    call.tensor.track = stub.track;
    if (is_routed && (call.why = route(&call, comm)) == HVD_PASS_COUNT)
        return HVD_MPI_SUCCESS;
    hvd_session_passed(call.why);
    int64_t start = hvd_mpi_job.watching ? hvd_now() : 0;
    if (call.record && hvd_mpi_job.compares)
        hvd_mpi_compare(call.entry, comm);
    hvd_trace(stub.track, HVD_PHASE_ALLREDUCE, hvd_entry_bytes(call.entry));
    int error = PASS_ON(MPI_Allreduce, input, output, count, type, op, comm);
    if (start)
        hvd_session.report.watched_time += hvd_now() - start;
    return error;
}

static int request_query(void *state, MpiStatus *status)
{
    (void)state;
    MpiStatus empty = {0};
    empty.words[hvd_mpi.source_word] = hvd_mpi.any_source;
    empty.words[hvd_mpi.source_word + 1] = HVD_MPI_ANY_TAG;
    memcpy(status, &empty, hvd_mpi.status_bytes);
    return HVD_MPI_SUCCESS;
}

static int request_free(void *state)
{
    (void)state;
    return HVD_MPI_SUCCESS;
}

/* A collective cannot be cancelled. */
static int request_cancel(void *state, int complete)
{
    (void)state, (void)complete;
    return hvd_mpi.other_error;
}

static void on_done(HvdTensor *tensor, HvdStatus status)
{
    if (status != HVD_OK)
        hvd_mpi_abort();
    Posted *posted = (Posted *)tensor;
    if (posted->staging.stage)
        hvd_mpi_unstage(posted->staging, tensor, true);
    hvd_ledger_complete(posted->ledger, tensor->track);
    HVD_MPI(Grequest_complete, posted->request);
    free(posted);
}

static int iallreduce(const void *input, void *output, int64_t count, MpiHandle type, MpiHandle op,
                      MpiHandle comm, MpiHandle *request)
{
    if (!request) { /* for MPI to report */
        hvd_session_passed(HVD_PASS_EMPTY);
        return PASS_ON(MPI_Iallreduce, input, output, count, type, op, comm, request);
    }
    Call call = {.tensor = {.input = input, .output = output, .done = on_done}};
    admit(&call, count, type, op, comm);
    HvdLedger *ledger = call.record ? call.record->ledger : NULL;
    if (call.why != HVD_PASS_COUNT) {
        hvd_session_passed(call.why);
        HvdPassed *passed = call.record ? hvd_mpi_passed_begin(call.record, call.entry, comm) : NULL;
        int error = PASS_ON(MPI_Iallreduce, input, output, count, type, op, comm, request);
        if (passed)
            hvd_mpi_passed_keep(passed, error == HVD_MPI_SUCCESS ? hvd_mpi_stored(request, 0) : NULL);
        return error;
    }
    HvdGroup *group = hvd_mpi_group(call.record, comm, false);
    HvdTensor tensor = call.tensor;
    tensor.track = hvd_ledger_post(ledger, call.entry, HVD_PHASE_NEGOTIATE);
    Posted *posted = malloc(sizeof *posted);
    if (!posted) {
        hvd_log(HVD_FATAL, "out of memory in MPI_Iallreduce");
        hvd_mpi_abort();
    }
    /* A generalized request works in every MPI call that takes one, from any language. */
    HVD_MPI(Grequest_start, request_query, request_free, request_cancel, NULL, request);
    HvdStaging staging = hvd_mpi_job.stages ? hvd_mpi_stage(&tensor) : (HvdStaging){0};
    *posted = (Posted){tensor, hvd_mpi_stored(request, 0), staging, ledger};
    if (hvd_allreduce_post(group, &posted->tensor) != HVD_OK)
        hvd_mpi_abort();
    return HVD_MPI_SUCCESS;
}

int MPI_Allreduce(const void *input, void *output, int count, MpiHandle type, MpiHandle op, MpiHandle comm)
{
    return allreduce(input, output, count, type, op, comm);
}

int MPI_Iallreduce(const void *input, void *output, int count, MpiHandle type, MpiHandle op, MpiHandle comm,
                   MpiHandle *request)
{
    return iallreduce(input, output, count, type, op, comm, request);
}

int MPI_Allreduce_c(const void *input, void *output, int64_t count, MpiHandle type, MpiHandle op,
                    MpiHandle comm)
{
    return allreduce(input, output, count, type, op, comm);
}

int MPI_Iallreduce_c(const void *input, void *output, int64_t count, MpiHandle type, MpiHandle op,
                     MpiHandle comm, MpiHandle *request)
{
    return iallreduce(input, output, count, type, op, comm, request);
}
