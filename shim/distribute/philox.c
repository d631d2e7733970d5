#include "shim/distribute/philox.h"
#include "shim/base/symbol.h"

static _Atomic bool in_own_stream;

void hvd_philox_seek(void *generator, uint64_t offset, int64_t is_own)
{
    static void *_Atomic cache;
    void (*seek)(void *, uint64_t) =
        hvd_symbol_real(&cache, "_ZN2at17CUDAGeneratorImpl28set_philox_offset_per_threadEm");
    seek(generator, offset);
    in_own_stream = is_own;
}

bool hvd_philox_is_own(void)
{
    return in_own_stream;
}

void hvd_philox_reset_rnn_state(void *generator)
{
    static void *_Atomic getter, *_Atomic setter;
    uint64_t (*get)(void *) = hvd_symbol_real(&getter, "_ZNK2at17CUDAGeneratorImpl10get_offsetEv");
    void (*set)(void *, uint64_t) = hvd_symbol_real(&setter, "_ZN2at17CUDAGeneratorImpl10set_offsetEm");
    set(generator, get(generator));
}
