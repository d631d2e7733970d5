/* The model's tensors, in the order in which the program made them. That numbers them alike on all ranks. */
#include "intercept/libtorch/internal.h"

#define MODULE "_ZN5torch2nn6Module"
#define CXX11_STRING "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"

HvdKnownList hvd_known;

/* Drops the tensors to which only this list still refers. */
static void prune(void)
{
    HvdKnown *kept = hvd_known.items;
    EACH_KNOWN (known) {
        if (hvd_use_count(known->tensor) > 1)
            *kept++ = *known;
        else
            hvd_tensor_drop(&known->tensor);
    }
    hvd_known.count = (size_t)(kept - hvd_known.items);
}

HvdKnown *hvd_known_find(Tensor tensor)
{
    for (size_t i = hvd_known.count; i--;)
        if (hvd_known.items[i].tensor == tensor)
            return &hvd_known.items[i];
    return NULL;
}

void hvd_known_add(Tensor tensor, HvdRole role)
{
    if (!hvd_defined(tensor) || hvd_trainer.in_backward)
        return;
    HvdKnown *known = hvd_known_find(tensor);
    if (known) {
        known->role = role > known->role ? role : known->role;
        return;
    }
    prune();
    hvd_known.items = hvd_torch_grow(hvd_known.items, hvd_known.count, sizeof *known);
    hvd_known.items[hvd_known.count++] =
        (HvdKnown){.tensor = hvd_tensor_share(tensor), .role = role, .born = hvd_trainer.batches};
}

/* A leaf that is older than the batch cannot have been made from the batch, so it counts as a weight. */
bool hvd_known_is_shared(const HvdKnown *known)
{
    return known->role == HVD_PARAMETER || (known->role == HVD_LEAF && known->born < hvd_trainer.batches);
}

static bool is_new(const HvdKnown *known)
{
    return known->role != HVD_LEAF && !known->made_equal;
}

static void connect_gpu(void)
{
    static bool is_connected;
    EACH_KNOWN (known) {
        if (!is_connected && known->role == HVD_PARAMETER && hvd_tensor_is_on_gpu(known->tensor)) {
            hvd_tensor_use_gpu(known->tensor);
            is_connected = hvd_ok(hvd_distribute_connect_gpu());
            return;
        }
    }
}

void hvd_known_make_equal(bool final)
{
    uint64_t digests[HVD_PARAMETER + 1] = {0};
    bool any = false;
    prune();
    EACH_KNOWN (known) {
        any |= is_new(known);
        if (is_new(known))
            digests[known->role] = hvd_tensor_digest(digests[known->role], known->tensor);
    }
    bool same = !any || hvd_ok(hvd_distribute_agree(hvd_mix(digests[HVD_PARAMETER], digests[HVD_BUFFER])));
    if (!same && final && !hvd_trainer.shards && !hvd_ok(hvd_distribute_agree(digests[HVD_PARAMETER])))
        hvd_distribute_warn(
            "the ranks' weights differed in a forward pass, and have only now been made rank 0's; "
            "draw the first weights from libtorch's generator, or seed the program's own");
    EACH_KNOWN (known) {
        if (!same && is_new(known))
            hvd_tensor_broadcast(known->tensor);
        known->made_equal |= final && known->role != HVD_LEAF;
    }
    connect_gpu();
}

uint64_t hvd_known_prepare(void)
{
    prune();
    bool has_model = false;
    EACH_KNOWN (known)
        has_model |= known->role == HVD_PARAMETER;
    uint64_t digest = 0;
    EACH_KNOWN (known) {
        /* A program without modules or optimizers has only its leaves. */
        if (!has_model && known->role == HVD_LEAF && (!hvd_trainer.has_sampler || hvd_known_is_shared(known)))
            known->role = HVD_PARAMETER;
        if (hvd_known_is_shared(known))
            digest = hvd_mix(digest, known->role == HVD_LEAF ? 0 : (uint64_t)hvd_tensor_count(known->tensor));
        if (known->role == HVD_PARAMETER && hvd_torch.requires_grad(known->tensor) &&
            !hvd_tensor_is_plain(known->tensor))
            hvd_torch_refuse(
                "a parameter is not a dense tensor of a usual type on the CPU or a CUDA device, and so "
                "cannot be distributed");
    }
    hvd_known_make_equal(true);
    return digest;
}

uint64_t hvd_weights_digest(void)
{
    uint64_t digest = 0;
    EACH_KNOWN (known)
        if (known->trained && (known->role == HVD_PARAMETER || hvd_policy.partition == HVD_PARTITION_SLICE))
            digest = hvd_tensor_digest(digest, known->tensor);
    return digest;
}

static void average(Tensor buffer, double share)
{
    if (!hvd_tensor_is_real(buffer)) {
        hvd_tensor_broadcast(buffer);
        return;
    }
    OWNED Tensor part = hvd_tensor_converted(buffer, TORCH_DOUBLE);
    HvdArray array = hvd_tensor_array(part);
    hvd_ok(hvd_distribute_mean(&array, share));
    hvd_tensor_overwrite(buffer, part);
}

/* Averages the buffers that differ between ranks, such as running statistics of one rank's samples. Finding
 * them means reading all buffers, so that is done only with `look_for_more`. */
void hvd_buffers_average(double share, bool look_for_more)
{
    EACH_KNOWN (known) {
        if (known->role != HVD_BUFFER || !hvd_tensor_is_plain(known->tensor))
            continue;
        if (look_for_more && !known->drifts)
            known->drifts = !hvd_ok(hvd_distribute_agree(hvd_tensor_digest(0, known->tensor)));
        if (known->drifts)
            average(known->tensor, share);
    }
}

HVD_HOOK(void, hvd_set_requires_grad, "_ZN3c1010TensorImpl17set_requires_gradEb", Tensor tensor, bool on)
{
    REAL(hvd_set_requires_grad)(tensor, on);
    if (on && hvd_torch_follows() && hvd_torch.is_leaf(&tensor))
        hvd_known_add(tensor, HVD_LEAF);
}

/* A factory such as torch::ones makes a leaf through this call. Views pass a subclass of AutogradMeta. */
HVD_HOOK(void, hvd_set_autograd_meta, SET_AUTOGRAD_META, Tensor tensor, void **meta)
{
    bool may_be_leaf =
        *meta && hvd_torch_follows() && !strcmp(hvd_class_name(*meta), "N5torch8autograd12AutogradMetaE");
    REAL(hvd_set_autograd_meta)(tensor, meta);
    if (may_be_leaf && hvd_torch.requires_grad(tensor) && hvd_torch.is_leaf(&tensor))
        hvd_known_add(tensor, HVD_LEAF);
}

static Tensor *note(Tensor *registered, HvdRole role)
{
    hvd_random_note_no_worker();
    if (!hvd_torch_follows())
        return registered;
    hvd_known_add(*registered, role);
    if (role == HVD_PARAMETER)
        hvd_random_use_own(false); /* the parameter is initialised next */
    return registered;
}

HVD_HOOK2(Tensor *, hvd_register_parameter, MODULE "18register_parameterE" CXX11_STRING "N2at6TensorEb",
          MODULE "18register_parameterESsN2at6TensorEb", void *module, void *name, Tensor *tensor,
          bool trains)
{
    return note(REAL(hvd_register_parameter)(module, name, tensor, trains), HVD_PARAMETER);
}

HVD_HOOK2(Tensor *, hvd_register_buffer, MODULE "15register_bufferE" CXX11_STRING "N2at6TensorE",
          MODULE "15register_bufferESsN2at6TensorE", void *module, void *name, Tensor *tensor)
{
    return note(REAL(hvd_register_buffer)(module, name, tensor), HVD_BUFFER);
}
