#include "shim/transport/gpu_staging.h"
#include "shim/base/log.h"

#include <pthread.h>
#include <stdlib.h>

enum { LEAST_BYTES = 4096, ROUNDED_UP_TO = 16 << 20 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static HvdStage *spares;

static size_t size_for(size_t bytes)
{
    size_t size = LEAST_BYTES;
    while (size < bytes)
        size += size < ROUNDED_UP_TO ? size : ROUNDED_UP_TO;
    return size;
}

/* Takes the smallest spare buffer that is large enough, or else the largest, which the caller then grows. So
 * there are never more buffers than were in use at once. */
static HvdStage *take_spare(CuContext context, size_t bytes)
{
    pthread_mutex_lock(&lock);
    HvdStage **best = NULL;
    for (HvdStage **link = &spares; *link; link = &(*link)->next) {
        size_t size = (*link)->bytes, so_far = best ? (*best)->bytes : 0;
        if ((*link)->context == context &&
            (!best || (so_far < bytes ? size > so_far : size >= bytes && size < so_far)))
            best = link;
    }
    HvdStage *stage = best ? *best : NULL;
    if (stage)
        *best = stage->next;
    pthread_mutex_unlock(&lock);
    return stage;
}

HvdStage *hvd_stage_take(int ordinal, size_t bytes)
{
    CuContext context = hvd_cuda_context(ordinal);
    HvdStage *stage = context ? take_spare(context, bytes) : NULL;
    if (stage && stage->bytes >= bytes)
        return stage;
    if (!context || (!stage && !(stage = hvd_allocate(1, sizeof *stage))))
        return NULL;
    HVD_IN_CONTEXT(stage->context = context);
    if (stage->memory)
        hvd_cuda.free_pinned(stage->memory);
    stage->bytes = size_for(bytes);
    if (HVD_CUDA(allocate_pinned, (void **)&stage->memory, stage->bytes, 0))
        return stage;
    free(stage);
    return NULL;
}

void hvd_stage_return(HvdStage *stage)
{
    pthread_mutex_lock(&lock);
    stage->next = spares;
    spares = stage;
    pthread_mutex_unlock(&lock);
}

bool hvd_stage_copy(const HvdStage *stage, void *to, const void *from, size_t bytes, CuStream stream)
{
    HVD_IN_CONTEXT(stage->context);
    return HVD_CUDA(copy, (CuAddress)to, (CuAddress)from, bytes, stream) && HVD_CUDA(stream_finish, stream);
}

bool hvd_stage_copy_on_own_stream(HvdStage *stage, void *to, const void *from, size_t bytes)
{
    HVD_IN_CONTEXT(stage->context);
    return (stage->stream || HVD_CUDA(stream_create, &stage->stream, 0, 0)) &&
           hvd_stage_copy(stage, to, from, bytes, stage->stream);
}
