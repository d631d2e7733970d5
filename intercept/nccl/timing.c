/* How long allreduces take on the GPU. A call returns before that, so events are read when they have passed.
 */
#include "intercept/nccl/internal.h"
#include "shim/base/clock.h"

void hvd_timing_read(HvdCommFacts *facts)
{
    for (; facts->timers_read < facts->timers_started; facts->timers_read++) {
        const HvdTimer *timer = &facts->timers[facts->timers_read % HVD_TIMERS];
        float milliseconds = 0;
        if (hvd_cuda.event_query(timer->end) != CUDA_OK ||
            hvd_cuda.elapsed(&milliseconds, timer->begin, timer->end) != CUDA_OK)
            return;
        hvd_session.report.gpu_time += (int64_t)((double)milliseconds * HVD_MILLISECOND);
        hvd_session.report.gpu_timed += timer->calls;
    }
}

static bool record(CuEvent *event, CuStream stream)
{
    return (*event || hvd_cuda.event_create(event, 0) == CUDA_OK) &&
           hvd_cuda.event_record(*event, stream) == CUDA_OK;
}

bool hvd_timing_begin(HvdCommFacts *facts, CuStream stream)
{
    if (!facts->context || !hvd_session_is_read())
        return false;
    HVD_IN_CONTEXT(facts->context);
    hvd_timing_read(facts);
    return facts->timers_started - facts->timers_read < HVD_TIMERS &&
           record(&facts->timers[facts->timers_started % HVD_TIMERS].begin, stream);
}

void hvd_timing_end(HvdCommFacts *facts, CuStream stream, uint64_t calls)
{
    HVD_IN_CONTEXT(facts->context);
    HvdTimer *timer = &facts->timers[facts->timers_started % HVD_TIMERS];
    timer->calls = calls;
    facts->timers_started += record(&timer->end, stream);
}
