/* Reading and writing Gloo's options, for which we have no header. */
#include "intercept/gloo/internal.h"
#include "shim/base/digest.h"
#include "shim/base/symbol.h"
#include "shim/kernel/kernel.h"

enum { SEGMENT_BYTES = 1 << 20, PROBES = 16, WIDEST = 16, DELETING_DESTRUCTOR = 1 };

typedef void Invoker(const HvdFunction *, void **out, const void **a, const void **b, size_t *count);

bool hvd_gloo_options_fit(const GlooOptions *options)
{
    size_t width = options->element_bytes;
    if (options->segment_bytes != SEGMENT_BYTES || options->inputs.begin || !options->outputs.begin ||
        options->outputs.end <= options->outputs.begin || options->outputs.limit < options->outputs.end ||
        !width || width > WIDEST || !options->reduce.manage || !options->reduce.invoke)
        return false;
    for (GlooBuffer **buffer = options->outputs.begin; buffer != options->outputs.end; buffer++)
        if ((*buffer)->bytes != options->count * width)
            return false;
    return true;
}

/* Fills `bytes` with patterns that are modest numbers, of either sign, in every floating-point format. */
static void fill(uint8_t *bytes, size_t width, uint64_t seed)
{
    static const uint8_t tops[] = {0x3f, 0x40, 0xbf, 0xc0};
    for (size_t at = 0; at < PROBES * width; at++) {
        uint8_t drawn = (uint8_t)hvd_mix(seed, at);
        bytes[at] = at % width == width - 1 ? tops[drawn % 4] : drawn;
    }
}

typedef struct {
    const HvdFunction *reduce;
    void *out;
    const void **sources;
} Probe;

static void run_probe(void *context)
{
    Probe *probe = context;
    ((Invoker *)probe->reduce->invoke)(probe->reduce, &probe->out, &probe->sources[0], &probe->sources[1],
                                       &(size_t){PROBES});
}

/* A std::function tells nothing about itself, so we try it on numbers that tell all our kernels apart. */
HvdCallEntry hvd_gloo_identify(const GlooOptions *options)
{
    _Alignas(WIDEST) uint8_t a[PROBES * WIDEST], b[PROBES * WIDEST];
    _Alignas(WIDEST) uint8_t theirs[PROBES * WIDEST], ours[PROBES * WIDEST];
    size_t width = options->element_bytes;
    fill(a, width, 1);
    fill(b, width, 1000);
    const void *sources[] = {a, b};
    hvd_kernel_in_default_mode(run_probe, &(Probe){&options->reduce, theirs, sources});
    for (int op = 0; op < HVD_OP_COUNT; op++) {
        for (int type = 0; type <= HVD_F64; type++) {
            if (hvd_type_size(type) != width || !hvd_op_defined(type, op))
                continue;
            hvd_kernel_reduce(&hvd_kernels_portable, type, op,
                              &(HvdReduction){ours, NULL, sources, 2, PROBES, HVD_TO_NEAREST});
            if (!memcmp(ours, theirs, PROBES * width))
                return (HvdCallEntry){.count = options->count, .type = (uint8_t)type, .op = (uint8_t)op};
        }
    }
    return (HvdCallEntry){.count = options->count, .type = HVD_OTHER_TYPE, .op = HVD_OTHER_OP};
}

void hvd_gloo_real_allreduce(const GlooOptions *options)
{
    static void *_Atomic cache;
    ((void (*)(const GlooOptions *))hvd_symbol_real(&cache, HVD_GLOO_ALLREDUCE))(options);
}

static void merge_bytes(const HvdFunction *self, void **out, const void **a, const void **b, size_t *count)
{
    (void)self;
    hvd_kernel_reduce(&hvd_kernels_portable, HVD_U8, HVD_OR,
                      &(HvdReduction){*out, NULL, (const void *[]){*a, *b}, 2, *count, HVD_TO_NEAREST});
}

/* Gloo copies the std::function, which calls this to copy or destroy its state. Ours has no state. */
static bool manage_nothing(void)
{
    return false;
}

static void destroy_buffer(GlooBuffer **buffer)
{
    (*buffer)->methods[DELETING_DESTRUCTOR](*buffer);
}

void hvd_gloo_gather(const GlooOptions *call, HvdIdentity identity, const void *mine, void *all, size_t bytes)
{
    static void *_Atomic cache;
    HvdReturned (*create)(void *, void *, size_t) =
        hvd_symbol_real(&cache, "_ZN4gloo7Context19createUnboundBufferEPvm");
    GlooOptions options = *call;
    options.count = bytes * (size_t)identity.size;
    options.element_bytes = 1;
    memset(all, 0, options.count);
    memcpy((char *)all + bytes * (size_t)identity.rank, mine, bytes);
    HVD_FINALLY(destroy_buffer) GlooBuffer *buffer = create(call->context, all, options.count).pointer;
    options.outputs = (HvdVector){&buffer, &buffer + 1, &buffer + 1};
    options.reduce = (HvdFunction){.manage = manage_nothing, .invoke = merge_bytes};
    hvd_gloo_real_allreduce(&options);
}
