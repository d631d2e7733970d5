/* The shared random stream and the rank's own. libtorch's default generator is the shared stream. While the
 * rank works on its own samples, a request for the default generator gets the rank's own instead. */
#include "intercept/libtorch/internal.h"
#include "shim/base/thread.h"
#include "shim/distribute/philox.h"

#include <sys/random.h>
#include <unistd.h>

typedef void *Generator;

/* A loader's workers draw at the same time as the main thread, so they have a third generator, `helpers`. */
static Generator shared, own, helpers, shared_on_gpu, own_on_gpu;
static bool uses_own, drew_shared; /* since the rank's own was in use */
static _Atomic bool helpers_divided;
static HVD_TLS bool is_no_worker;
static uint64_t last_seed;

HVD_HOOK(const Generator *, hvd_default_generator, "_ZN2at6detail22getDefaultCPUGeneratorEv", void)
{
    if (hvd_torch_attached() && gettid() != getpid())
        return helpers_divided && !is_no_worker ? &helpers : REAL(hvd_default_generator)();
    drew_shared |= shared && !uses_own;
    return uses_own ? &own : REAL(hvd_default_generator)();
}

static void seed_on_gpu(Generator generator, uint64_t seed)
{
    static void *_Atomic cache;
    void (*set_seed)(Generator, uint64_t) =
        hvd_symbol_real(&cache, "_ZN2at17CUDAGeneratorImpl16set_current_seedEm");
    set_seed(generator, seed);
}

HVD_INTERPOSE(const Generator *, hvd_gpu_generator, "_ZN2at4cuda6detail23getDefaultCUDAGeneratorEa",
              int8_t index)
{
    static void *_Atomic cache;
    const Generator *real = HVD_NEXT(hvd_gpu_generator)(index);
    if (!shared || gettid() != getpid() || !hvd_torch_attached())
        return real;
    if (!shared_on_gpu) {
        void (*create)(Generator *, int8_t) =
            hvd_symbol_real(&cache, "_ZN2at4cuda6detail19createCUDAGeneratorEa");
        create(&own_on_gpu, index);
        seed_on_gpu(shared_on_gpu = *real, last_seed);
        seed_on_gpu(own_on_gpu, hvd_distribute_seed(last_seed));
    }
    drew_shared |= !uses_own;
    return uses_own && *real == shared_on_gpu ? &own_on_gpu : real;
}

/* cuDNN has one dropout state for all RNNs. It must be the same on all ranks while they draw from the shared
 * stream, and differ while each draws from its own. So it is built anew when an RNN needs the other kind.
 * Python's RNNs come here too, and hvd_torch is not filled in for them. */
static void prepare_rnn_dropout(const Tensor *input)
{
    static _Atomic bool state_is_own;
    static void *_Atomic cache;
    bool is_own = hvd_philox_is_own() || (uses_own && gettid() == getpid());
    if (is_own == state_is_own)
        return;
    TorchDevice (*device_of)(Tensor) = hvd_symbol_real(&cache, "_ZNK3c1010TensorImpl13device_customEv");
    TorchDevice device = device_of(*input);
    if (device.type != TORCH_CUDA)
        return;
    hvd_philox_reset_rnn_state(*hvd_gpu_generator(device.index));
    state_is_own = is_own;
}

/* `parameters` are the tensors and lists between the input and the options. The operators for packed
 * sequences have no `batch_first`, and ignore it. */
#define RNN(function, name, parameters, ...)                                                                 \
    HVD_INTERPOSE(Tensor *, function, "_ZN2at6native" name, Tensor *results, const Tensor *input,            \
                  WITHOUT_BRACKETS parameters, bool has_biases, int64_t layers, double dropout, bool trains, \
                  bool both_ways, bool batch_first)                                                          \
    {                                                                                                        \
        if (trains && dropout > 0)                                                                           \
            prepare_rnn_dropout(input);                                                                      \
        return HVD_NEXT(function)(results, input, __VA_ARGS__, has_biases, layers, dropout, trains,          \
                                  both_ways, batch_first);                                                   \
    }
#define WITHOUT_BRACKETS(...) __VA_ARGS__
#define LIST "N3c108ArrayRefIS1_EE"
#define SIMPLE_RNN(function, name)                                                                          \
    RNN(function, name "E" TENSOR "S3_" LIST "bldbbb", (void *state, Ints weights), state, weights)         \
    RNN(function##_packed, name "E" TENSOR "S3_S3_" LIST "bldbb", (void *sizes, void *state, Ints weights), \
        sizes, state, weights)

SIMPLE_RNN(hvd_gru, "3gru")
SIMPLE_RNN(hvd_rnn_tanh, "8rnn_tanh")
SIMPLE_RNN(hvd_rnn_relu, "8rnn_relu")
RNN(hvd_lstm, "4lstmE" TENSOR LIST "S6_bldbbb", (Ints state, Ints weights), state, weights)
RNN(hvd_lstm_packed, "4lstmE" TENSOR "S3_" LIST "S6_bldbb", (void *sizes, Ints state, Ints weights), sizes,
    state, weights)

HVD_HOOK(void, hvd_set_seed, "_ZN2at16CPUGeneratorImpl16set_current_seedEm", Generator generator,
         uint64_t seed)
{
    if (!shared ||
        (generator != shared && generator != own && (generator != helpers || !hvd_trainer.shards))) {
        REAL(hvd_set_seed)(generator, seed);
        return;
    }
    hvd_random_note_no_worker();
    REAL(hvd_set_seed)(shared, last_seed = seed);
    REAL(hvd_set_seed)(own, hvd_distribute_seed(seed));
    if (gettid() == getpid())
        hvd_random_use_own(false);
    if (!helpers_divided) /* no worker is using it */
        REAL(hvd_set_seed)(helpers, hvd_distribute_seed(seed));
}

void hvd_random_note_no_worker(void)
{
    is_no_worker = hvd_trainer.shards;
}

void hvd_random_start(void)
{
    hvd_torch.create_generator(&own, 0);
    hvd_torch.create_generator(&helpers, 0);
    shared = *REAL(hvd_default_generator)();
    hvd_set_seed(shared, hvd_mix(hvd_rank_context.seed, 0));
}

void hvd_random_use_own(bool wanted)
{
    bool has_begun = helpers_divided || hvd_trainer.has_optimizer || hvd_training.passes;
    uses_own = wanted || (hvd_policy.partition == HVD_PARTITION_RESEED && has_begun);
    drew_shared &= !uses_own;
}

/* Handles a backward pass in a step that seemed to be over. If the step has drawn from the shared stream for
 * slices of different sizes, that stream differs between the ranks, and is seeded again. */
void hvd_random_note_backward(void)
{
    if (!hvd_trainer.divided || uses_own)
        return;
    if (drew_shared)
        REAL(hvd_set_seed)(shared, hvd_mix(last_seed, hvd_training.passes));
    if (drew_shared && shared_on_gpu)
        seed_on_gpu(shared_on_gpu, hvd_mix(last_seed, hvd_training.passes));
    hvd_random_use_own(true);
}

static void restore(const bool (*before)[2])
{
    uses_own = (*before)[0];
    drew_shared = (*before)[1];
}

/* randperm uses the shared stream, since a program that has left its loop early may split its data anew. The
 * exception is a permutation of a slice's size, as in mixup. */
HVD_HOOK2(Tensor *, hvd_permute, "_ZN2at6native16randperm_out_cpuElSt8optionalINS_9GeneratorEERNS_6TensorE",
          "_ZN2at6native16randperm_out_cpuElN3c108optionalINS_9GeneratorEEERNS_6TensorE", int64_t count,
          void *generator, Tensor *result)
{
    if (!hvd_torch_follows() || hvd_policy.partition != HVD_PARTITION_SLICE || hvd_is_slice_size(count))
        return REAL(hvd_permute)(count, generator, result);
    HVD_FINALLY(restore) const bool before[2] = {uses_own, drew_shared};
    uses_own = false;
    return REAL(hvd_permute)(count, generator, result);
}

void hvd_random_divide_helpers(void)
{
    helpers_divided = true;
    hvd_random_use_own(false);
}

/* std::random_device, from which programs seed their splits and shuffles, gives the same numbers on all
 * ranks. It may be called before libtorch is ready, so this hook must not attach the process. */
HVD_INTERPOSE(unsigned, hvd_random_device, "_ZNSt13random_device9_M_getvalEv", void *device)
{
    static uint64_t drawn;
    static pid_t compiled_rank; /* -1 for any other process */
    bool asks = hvd_rank_context.job.size && gettid() == getpid();
    if (asks && !compiled_rank)
        compiled_rank =
            hvd_library_loaded("libtorch_cpu") && !hvd_library_loaded("libtorch_python") ? getpid() : -1;
    if (asks && compiled_rank == getpid())
        return (unsigned)(uses_own ? hvd_distribute_seed(hvd_rank_context.seed)
                                   : hvd_mix(hvd_rank_context.seed, ++drawn));
    /* Some libraries bring their own copy of the class, with another layout, so the next definition of this
     * symbol may be the wrong one. */
    unsigned value = 0;
    return getrandom(&value, sizeof value, 0) == sizeof value ? value : HVD_NEXT(hvd_random_device)(device);
}
