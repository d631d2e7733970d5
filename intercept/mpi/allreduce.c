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
} Posted;

HVD_DECLARE_REAL(MPI_Allreduce);
HVD_DECLARE_REAL(MPI_Iallreduce);

/* Completes the tensor and returns its group, or returns NULL and the reason to pass the call through. */
static HvdGroup *admit(HvdTensor *tensor, int count, MpiHandle type, MpiHandle op, MpiHandle comm,
                       HvdPassReason *why)
{
    *why = hvd_mpi_job.idle_reason;
    if (!hvd_session.engine || !hvd_mpi_translate(type, op, tensor, why))
        return NULL;
    /* Apart from a count of 0 these are errors, and MPI's to report. */
    *why = HVD_PASS_EMPTY;
    if (count <= 0 || !tensor->input || !tensor->output || tensor->output == OMPI_IN_PLACE)
        return NULL;
    tensor->count = (size_t)count;
    if (tensor->input == OMPI_IN_PLACE)
        tensor->input = tensor->output;
    *why = HVD_PASS_COMMUNICATOR;
    return hvd_mpi_group(comm, !tensor->done);
}

HVD_EXPORT int MPI_Allreduce(const void *input, void *output, int count, MpiHandle type, MpiHandle op,
                             MpiHandle comm)
{
    HvdTensor tensor = {.input = input, .output = output};
    HvdPassReason why;
    HvdGroup *group = admit(&tensor, count, type, op, comm, &why);
    if (group) {
        HvdStaging staging = hvd_mpi_job.stages ? hvd_mpi_stage(&tensor) : (HvdStaging){0};
        HvdStatus status = hvd_allreduce(group, &tensor);
        if (staging.stage)
            hvd_mpi_unstage(staging, &tensor, status == HVD_OK);
        if (status == HVD_OK)
            return OMPI_SUCCESS;
        if (status == HVD_FAILED)
            hvd_mpi_abort();
        why = HVD_PASS_MEMORY;
    }
    hvd_session_passed(why);
    int64_t start = hvd_mpi_job.watching ? hvd_now() : 0;
    int error = HVD_REAL(MPI_Allreduce)(input, output, count, type, op, comm);
    if (start)
        hvd_session.report.watched_time += hvd_now() - start;
    return error;
}

static int request_query(void *state, MpiStatus *status)
{
    (void)state;
    *status = (MpiStatus){.source = OMPI_ANY_SOURCE, .tag = OMPI_ANY_TAG};
    return OMPI_SUCCESS;
}

static int request_free(void *state)
{
    (void)state;
    return OMPI_SUCCESS;
}

/* A collective cannot be cancelled. */
static int request_cancel(void *state, int complete)
{
    (void)state, (void)complete;
    return OMPI_ERR_OTHER;
}

static void on_done(HvdTensor *tensor, HvdStatus status)
{
    if (status != HVD_OK)
        hvd_mpi_abort();
    Posted *posted = (Posted *)tensor;
    if (posted->staging.stage)
        hvd_mpi_unstage(posted->staging, tensor, true);
    HVD_MPI(Grequest_complete, posted->request);
    free(posted);
}

HVD_EXPORT int MPI_Iallreduce(const void *input, void *output, int count, MpiHandle type, MpiHandle op,
                              MpiHandle comm, MpiHandle *request)
{
    HvdTensor tensor = {.input = input, .output = output, .done = on_done};
    HvdPassReason why = HVD_PASS_THREADS;
    bool threadless = hvd_session.engine && !hvd_mpi_job.can_defer;
    HvdGroup *group = threadless || !request ? NULL : admit(&tensor, count, type, op, comm, &why);
    if (!group) {
        hvd_session_passed(why);
        return HVD_REAL(MPI_Iallreduce)(input, output, count, type, op, comm, request);
    }
    Posted *posted = malloc(sizeof *posted);
    if (!posted) {
        hvd_log(HVD_FATAL, "out of memory in MPI_Iallreduce");
        hvd_mpi_abort();
    }
    /* A generalized request works in every MPI call that takes one, from any language. */
    HVD_MPI(Grequest_start, request_query, request_free, request_cancel, NULL, request);
    HvdStaging staging = hvd_mpi_job.stages ? hvd_mpi_stage(&tensor) : (HvdStaging){0};
    *posted = (Posted){tensor, *request, staging};
    if (hvd_allreduce_post(group, &posted->tensor) != HVD_OK)
        hvd_mpi_abort();
    return OMPI_SUCCESS;
}
