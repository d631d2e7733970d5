/* Stages buffers that are on a CUDA device through host memory. Only some ranks may have such buffers, so
 * staging must be invisible to the others. MPI knows no streams: the input is ready when the call is made,
 * or is being written on the default stream, and the output must be ready when the call completes. */
#include "intercept/mpi/internal.h"

static void copy(HvdStage *stage, void *to, const void *from, size_t bytes)
{
    if (!hvd_stage_copy_on_own_stream(stage, to, from, bytes))
        hvd_mpi_abort();
}

HvdStaging hvd_mpi_stage(HvdTensor *tensor)
{
    int ordinal = hvd_cuda_holder(tensor->output);
    if (ordinal < 0 && tensor->input != tensor->output)
        ordinal = hvd_cuda_holder(tensor->input);
    if (ordinal < 0)
        return (HvdStaging){0};
    HvdStaging staging = {hvd_stage_take(ordinal, hvd_tensor_bytes(tensor)), tensor->output};
    if (!staging.stage)
        hvd_mpi_abort();
    copy(staging.stage, staging.stage->memory, tensor->input, hvd_tensor_bytes(tensor));
    tensor->input = tensor->output = staging.stage->memory;
    return staging;
}

void hvd_mpi_unstage(HvdStaging staging, const HvdTensor *tensor, bool is_reduced)
{
    if (is_reduced)
        copy(staging.stage, staging.output, tensor->output, hvd_tensor_bytes(tensor));
    hvd_stage_return(staging.stage);
}
