/* Hands the gradients of a backward pass to the replica, as early as is safe. A gradient on its way is taken
 * from its parameter, so that autograd cannot add to it meanwhile. */
#include "intercept/libtorch/sharded.h"

#include <stdlib.h>

typedef struct {
    HvdKnown *known;
    Tensor *place; /* of the parameter's gradient */
    Tensor total;  /* what has been summed already, in this pass or an earlier one */
    Tensor summing;
    bool is_large;
} Slot;

static Slot *slots;
static HvdArray *table;
static size_t slot_count;
static double before_sum, after_sum;
static bool offers, has_stream;
static Tensor on_gpu; /* any parameter that is */

static Tensor take(Tensor *place)
{
    Tensor gradient = hvd_defined(*place);
    *place = hvd_torch.undefined;
    return gradient;
}

/* One that is dense, laid out as on the other ranks, and whose memory nothing else reads. */
static Tensor make_summable(Tensor gradient, Tensor parameter, double factor)
{
    NO_GRAD;
    if (!hvd_tensor_is_plain(parameter))
        hvd_torch_refuse("a tensor with a gradient is not a dense one, which cannot be distributed");
    if (hvd_tensor_is_plain(gradient) && hvd_tensor_is_dense(gradient) &&
        hvd_tensor_is_laid_out_like(gradient, parameter) && !hvd_tensor_shares_memory(gradient)) {
        hvd_tensor_scale(gradient, factor);
        return gradient;
    }
    Tensor copy = hvd_tensor_filled_like(parameter, 0);
    hvd_tensor_add(copy, gradient, factor);
    hvd_tensor_drop(&gradient);
    return copy;
}

/* On a GPU the factors are applied while packing. */
static double unless_on_gpu(const Slot *slot, double factor)
{
    return hvd_tensor_is_on_gpu(slot->known->tensor) ? 1 : factor;
}

/* With sharded tensors a gradient is the true one. This is the rank's term of it: a whole one is rank 0's. */
static Tensor own_term(Tensor gradient, Tensor parameter)
{
    if (!hvd_trainer.shards || !gradient)
        return hvd_tensor_share(gradient);
    if (hvd_sharded_is_partial(gradient))
        return hvd_sharded_part(gradient);
    hvd_sharded_gather(gradient, 0);
    return hvd_policy.rank ? hvd_tensor_filled_like(parameter, 0) : hvd_tensor_share(gradient);
}

/* Every rank has all of a sparse one, so it stays as it is. */
static bool is_kept(Tensor gradient)
{
    return hvd_trainer.shards && gradient && !hvd_tensor_is_plain(gradient);
}

static HvdArray collect(Slot *slot)
{
    NO_GRAD;
    Tensor gradient = take(slot->place), parameter = slot->known->tensor;
    if (is_kept(gradient)) {
        hvd_tensor_scale(slot->summing = gradient,
                         hvd_tensor_is_on_gpu(parameter) ? before_sum * after_sum : before_sum);
        return (HvdArray){0};
    }
    Tensor term = own_term(gradient, parameter);
    hvd_tensor_drop(&gradient);
    slot->summing = make_summable(term, parameter, unless_on_gpu(slot, before_sum));
    return hvd_tensor_array(slot->summing);
}

void hvd_exchange_begin(const HvdPass *pass, bool in_backward)
{
    slots = hvd_torch_grow(slots, hvd_known.count, sizeof *slots);
    table = hvd_torch_grow(table, hvd_known.count, sizeof *table);
    slot_count = 0;
    on_gpu = NULL;
    EACH_KNOWN (known) {
        if (!hvd_known_is_shared(known))
            continue;
        HvdArray array = hvd_tensor_is_plain(known->tensor) ? hvd_tensor_array(known->tensor) : (HvdArray){0};
        Tensor *place = hvd_torch.gradient(known->tensor);
        on_gpu = array.type & HVD_ON_GPU ? known->tensor : on_gpu;
        slots[slot_count++] =
            (Slot){known, place, in_backward && pass->role == HVD_PASS_REDUCES ? take(place) : NULL, NULL,
                   (int64_t)hvd_array_bytes(&array) >= hvd_policy.early_bytes};
    }
    before_sum = pass->before_sum;
    after_sum = pass->after_sum;
    hvd_gradients_scale(before_sum, after_sum);
    has_stream = false;
    offers = in_backward && pass->role == HVD_PASS_REDUCES;
    hvd_ok(hvd_gradients_begin((int64_t)slot_count, in_backward));
}

/* Autograd orders its streams only when it ends, so gradients from several must wait for that. */
static bool is_on_one_stream(void)
{
    static CuStream first;
    CuStream stream = on_gpu ? hvd_tensor_stream(on_gpu) : NULL;
    first = has_stream ? first : stream;
    has_stream = true;
    return stream == first;
}

/* Autograd's temporaries refer to the newest gradient, so each goes when the next is about to arrive. */
HVD_HOOK(HvdVector *, hvd_accumulate,
         "_ZN5torch8autograd14AccumulateGrad5applyEOSt6vectorIN2at6TensorESaIS4_EE", HvdVector *result,
         void *node, HvdVector *gradients)
{
    if (hvd_torch_follows() && offers && (offers = is_on_one_stream())) {
        UNSEEN;
        for (size_t i = 0; i < slot_count; i++) {
            Tensor arrived = hvd_defined(*slots[i].place);
            if (slots[i].is_large && !slots[i].summing && arrived && !is_kept(arrived)) {
                HvdArray array = collect(&slots[i]);
                hvd_ok(hvd_gradients_offer((int64_t)i, array.data, array.count, array.type));
            }
        }
    }
    return REAL(hvd_accumulate)(result, node, gradients);
}

/* Makes what only other ranks have. */
static void supply(Slot *slot, HvdArray *wanted)
{
    slot->summing = hvd_tensor_filled_like(slot->known->tensor, 0);
    HvdArray zeros = hvd_tensor_array(slot->summing);
    if (zeros.count != wanted->count || zeros.type != wanted->type)
        hvd_torch_refuse("another rank has a gradient for a parameter that this one has in another shape");
    wanted->data = zeros.data;
}

static void settle(Slot *slot)
{
    slot->known->trained = true;
    if (is_kept(slot->total) && !is_kept(slot->summing)) {
        OWNED Tensor sparse = slot->total;
        slot->total = hvd_tensor_filled_like(slot->known->tensor, 0);
        hvd_tensor_add(slot->total, sparse, 1);
    }
    if (slot->total) {
        hvd_tensor_add(slot->total, slot->summing, unless_on_gpu(slot, after_sum));
        hvd_tensor_drop(&slot->summing);
    } else {
        hvd_tensor_scale(slot->summing, unless_on_gpu(slot, after_sum));
        slot->total = slot->summing;
        slot->summing = NULL;
    }
}

/* Returns whether another is needed, for what a pass inside this one added after a gradient had gone. */
static bool run_round(void)
{
    bool late = false;
    for (size_t i = 0; i < slot_count; i++) {
        bool arrived = hvd_defined(*slots[i].place);
        late |= arrived && slots[i].summing;
        table[i] = arrived && !slots[i].summing ? collect(&slots[i]) : (HvdArray){0};
    }
    hvd_ok(hvd_gradients_agree(table, late));
    for (size_t i = 0; i < slot_count; i++)
        if (table[i].count && !table[i].data)
            supply(&slots[i], &table[i]);
    if (on_gpu)
        hvd_tensor_use_gpu(on_gpu);
    bool more = hvd_ok(hvd_gradients_finish(table));
    for (size_t i = 0; i < slot_count; i++)
        if (slots[i].summing)
            settle(&slots[i]);
    return more;
}

/* What is still being summed stays allocated: other ranks may write to it. */
void hvd_exchange_give_back(void)
{
    for (size_t i = 0; i < slot_count; i++) {
        if (slots[i].total) {
            hvd_tensor_drop(slots[i].place);
            *slots[i].place = slots[i].total;
        }
    }
    slot_count = 0;
    offers = false;
}

bool hvd_exchange_finish(void)
{
    NO_GRAD;
    uint64_t before = hvd_training.gradients;
    while (run_round())
        hvd_ok(hvd_gradients_begin((int64_t)slot_count, false));
    hvd_exchange_give_back();
    return hvd_training.gradients != before;
}

void hvd_exchange_flush(void)
{
    HvdPass pass = {0};
    if (!hvd_step_flush(&pass))
        return;
    hvd_exchange_begin(&pass, false);
    hvd_exchange_finish();
}

Tensor hvd_exchange_one(const HvdPass *pass, Tensor gradient, Tensor parameter)
{
    NO_GRAD;
    if (is_kept(gradient))
        return hvd_tensor_times(gradient, pass->before_sum * pass->after_sum);
    OWNED Tensor term = own_term(gradient, parameter);
    int64_t holders = gradient != NULL;
    hvd_ok(hvd_replica_sum(&(HvdArray){&holders, 1, HVD_I64}));
    if (!holders)
        return NULL;
    Tensor sum = hvd_tensor_filled_like(parameter, 0);
    if (gradient)
        hvd_tensor_add(sum, term, pass->before_sum);
    HvdArray array = hvd_tensor_array(sum);
    hvd_ok(hvd_replica_sum(&array));
    hvd_tensor_scale(sum, pass->after_sum);
    return sum;
}
