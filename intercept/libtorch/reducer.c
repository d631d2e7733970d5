/* Hands the gradients of a backward pass to shim/distribute, as early as is safe. While a gradient is being
 * summed it is detached from its parameter, so that autograd cannot add to it. */
#include "intercept/libtorch/sharded/sharded.h"

typedef struct {
    HvdKnown *known;
    Tensor *place; /* of the gradient: in the parameter, or in what grad() returns */
    Tensor total;  /* what has been summed already, in this pass or an earlier one */
    Tensor summing;
    bool goes_early;
    bool folds; /* the pass's gradient is summed in `total`, to save the GPU's memory */
} Slot;

static Slot *slots;
static HvdArray *table;
static size_t slot_count;
static double before_sum, after_sum;
static bool sends_early;
static bool must_copy; /* grad() may return one tensor twice, or one that the program gave it */
static Tensor on_gpu;  /* any parameter on a GPU */

static Tensor take(Tensor *place)
{
    Tensor gradient = hvd_defined(*place);
    *place = hvd_torch.undefined;
    return gradient;
}

static bool is_coo(Tensor gradient)
{
    return !strcmp(hvd_class_name(gradient), "N2at16SparseTensorImplE");
}

/* PyTorch gives freed memory back at once to the stream that allocated it, which may be any that backward has
 * used. This makes it wait for the current stream first. A sharded tensor would be gathered, so give its
 * part. */
static void record_stream(Tensor gradient)
{
    if (!on_gpu || !gradient || !hvd_tensor_is_on_gpu(gradient))
        return;
    if (hvd_tensor_is_plain(gradient)) {
        hvd_tensor_record_stream(gradient);
    } else if (is_coo(gradient)) {
        OWNED Tensor indices = NULL;
        OWNED Tensor values = NULL;
        hvd_torch.indices(&indices, &gradient);
        hvd_torch.values(&values, &gradient);
        hvd_tensor_record_stream(indices);
        hvd_tensor_record_stream(values);
    }
}

/* Returns the scaled gradient as a dense tensor, laid out as on the other ranks, that shares no memory. */
static Tensor make_summable(Tensor gradient, Tensor parameter, double factor)
{
    if (!hvd_tensor_is_plain(parameter))
        hvd_torch_refuse("a tensor with a gradient is not a dense one, which cannot be distributed");
    if (!must_copy && hvd_tensor_is_plain(gradient) && hvd_tensor_is_dense(gradient) &&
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

/* Returns this rank's term of the sum. With sharded tensors, a gradient that is not a partial sum is already
 * complete, so only rank 0 contributes it. */
static Tensor own_term(Tensor gradient, Tensor parameter)
{
    if (!hvd_trainer.shards)
        return hvd_tensor_share(gradient);
    if (hvd_sharded_is_partial(gradient))
        return hvd_sharded_part(gradient);
    hvd_sharded_gather(gradient, 0);
    return hvd_policy.rank ? hvd_tensor_filled_like(parameter, 0) : hvd_tensor_share(gradient);
}

/* Only the COO layout can be gathered. With sharded tensors nothing is gathered, so any layout is kept. */
static bool is_sparse(Tensor gradient)
{
    if (hvd_trainer.shards)
        return gradient && !hvd_tensor_is_plain(gradient);
    return gradient && is_coo(gradient);
}

/* Turns the slot's total into this rank's term of the sum. Only rank 0's keeps the earlier value. */
static Tensor fold(Slot *slot, Tensor gradient)
{
    Tensor term = hvd_tensor_share(slot->total);
    if (hvd_policy.rank)
        hvd_tensor_fill(term, 0);
    else
        hvd_tensor_scale(term, 1 / (before_sum * after_sum));
    if (gradient)
        hvd_tensor_add(term, gradient, 1);
    return term;
}

/* Takes the gradient from its place, and returns its entry in the table. A sparse one is not scaled yet. With
 * sharded tensors every rank has the whole of a sparse gradient, so the round need not know of it. */
static HvdArray collect(Slot *slot)
{
    NO_GRAD;
    Tensor gradient = take(slot->place), parameter = slot->known->tensor;
    /* make_summable refuses a leaf that is sparse itself. */
    if (is_sparse(gradient) && (hvd_trainer.shards || hvd_tensor_is_plain(parameter))) {
        record_stream(slot->summing = gradient);
        return (HvdArray){.type = hvd_trainer.shards ? 0 : HVD_SPARSE};
    }
    Tensor term = own_term(gradient, parameter);
    hvd_tensor_drop(&gradient);
    record_stream(term);
    if (slot->folds) {
        slot->summing = fold(slot, term);
        hvd_tensor_drop(&term);
    } else {
        slot->summing = make_summable(term, parameter, unless_on_gpu(slot, before_sum));
    }
    return hvd_tensor_array(slot->summing);
}

static void reset(const HvdPass *pass, size_t most_slots)
{
    slots = hvd_torch_grow(slots, most_slots, sizeof *slots);
    table = hvd_torch_grow(table, most_slots, sizeof *table);
    slot_count = 0;
    on_gpu = NULL;
    sends_early = must_copy = false;
    before_sum = pass->before_sum;
    after_sum = pass->after_sum;
    hvd_gradients_scale(before_sum, after_sum);
}

static void add_slot(HvdKnown *known, Tensor *place, Tensor total)
{
    HvdArray array = hvd_tensor_is_plain(known->tensor) ? hvd_tensor_array(known->tensor) : (HvdArray){0};
    on_gpu = array.type & HVD_ON_GPU ? known->tensor : on_gpu;
    slots[slot_count++] =
        (Slot){known, place, total, NULL, (int64_t)hvd_array_bytes(&array) >= hvd_policy.early_bytes, false};
}

static void agree_on_folds(void)
{
    bool any = false;
    for (size_t i = 0; i < slot_count; i++) {
        Tensor earlier = slots[i].total;
        slots[i].folds = earlier && hvd_tensor_is_plain(earlier) && hvd_tensor_is_on_gpu(earlier) &&
                         !hvd_torch.requires_grad(earlier) && hvd_tensor_is_dense(earlier) &&
                         hvd_tensor_is_laid_out_like(earlier, slots[i].known->tensor);
        table[i] = slots[i].folds ? hvd_tensor_array(earlier) : (HvdArray){0};
        any |= slots[i].folds;
    }
    bool is_agreed = any && hvd_ok(hvd_gradients_may_fold(table, (int64_t)slot_count));
    for (size_t i = 0; i < slot_count; i++)
        slots[i].folds &= is_agreed;
}

void hvd_reducer_begin(const HvdPass *pass, bool in_backward)
{
    reset(pass, hvd_known.count);
    sends_early = in_backward && pass->role == HVD_PASS_REDUCES;
    EACH_KNOWN (known) {
        if (!hvd_known_is_shared(known))
            continue;
        Tensor *place = hvd_torch.gradient(known->tensor);
        add_slot(known, place, sends_early ? take(place) : NULL);
    }
    hvd_ok(hvd_gradients_begin((int64_t)slot_count, in_backward));
    if (on_gpu)
        agree_on_folds();
}

/* Whether the gradient before this one arrived on the same CUDA stream. */
static bool is_on_same_stream(void)
{
    static CuStream last;
    CuStream before = last;
    last = on_gpu ? hvd_tensor_stream(on_gpu) : NULL;
    return last == before;
}

/* Autograd's temporaries still refer to the newest gradient, so each is sent when the next one arrives. */
HVD_HOOK(HvdVector *, hvd_accumulate,
         "_ZN5torch8autograd14AccumulateGrad5applyEOSt6vectorIN2at6TensorESaIS4_EE", HvdVector *result,
         void *node, HvdVector *gradients)
{
    if (hvd_torch_follows() && sends_early) {
        UNSEEN;
        bool is_ordered = is_on_same_stream();
        for (size_t i = 0; i < slot_count; i++) {
            Tensor arrived = hvd_defined(*slots[i].place);
            if (!slots[i].goes_early || slots[i].summing || !arrived || is_sparse(arrived))
                continue;
            if (is_ordered) {
                HvdArray array = collect(&slots[i]);
                hvd_ok(hvd_gradients_mark_ready((int64_t)i, array.data, array.count, array.type));
            } else { /* autograd synchronises its streams only when the pass ends */
                slots[i].goes_early = false;
            }
        }
    }
    return REAL(hvd_accumulate)(result, node, gradients);
}

/* Supplies a dense gradient that only other ranks have. This rank has none, or a sparse one. */
static void fill_unused(Slot *slot, HvdArray *wanted)
{
    OWNED Tensor sparse = slot->summing;
    slot->summing = slot->folds ? fold(slot, NULL) : hvd_tensor_filled_like(slot->known->tensor, 0);
    if (sparse)
        hvd_tensor_add(slot->summing, sparse, unless_on_gpu(slot, before_sum));
    HvdArray own = hvd_tensor_array(slot->summing);
    if (own.count != wanted->count || own.type != wanted->type)
        hvd_torch_refuse("another rank has a gradient for a parameter that this one has in another shape");
    wanted->data = own.data;
}

static void sum_sparse(Slot *slot)
{
    OWNED Tensor own = slot->summing;
    OWNED Tensor scaled = own ? hvd_tensor_times(own, before_sum * after_sum) : NULL;
    slot->summing =
        hvd_trainer.shards ? hvd_tensor_share(scaled) : hvd_sparse_sum(scaled, slot->known->tensor);
}

/* Adds the finished sum to the slot's total. */
static void finalize(Slot *slot)
{
    OWNED Tensor sum = slot->summing;
    double factor = is_sparse(sum) ? 1 : unless_on_gpu(slot, after_sum);
    slot->summing = NULL;
    slot->known->trained = true;
    slot->folds = false;
    record_stream(sum); /* the current stream waits for it by now */
    if (sum == slot->total)
        return;
    record_stream(slot->total);
    if (is_sparse(slot->total) && !is_sparse(sum))
        slot->total = make_summable(slot->total, slot->known->tensor, 1);
    if (slot->total) {
        hvd_tensor_add(slot->total, sum, factor);
    } else {
        hvd_tensor_scale(sum, factor);
        slot->total = hvd_tensor_share(sum);
    }
}

/* Returns whether another round is needed, because a nested pass added to a gradient already sent. */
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
            fill_unused(&slots[i], &table[i]);
    if (on_gpu)
        hvd_tensor_use_gpu(on_gpu);
    bool more = hvd_ok(hvd_gradients_finish(table));
    for (size_t i = 0; i < slot_count; i++) {
        if (table[i].type == HVD_SPARSE || is_sparse(slots[i].summing))
            sum_sparse(&slots[i]);
        if (slots[i].summing)
            finalize(&slots[i]);
    }
    return more;
}

/* Gives the parameters their gradients back. Unfinished sums stay allocated: other ranks may write there. */
void hvd_reducer_give_back(void)
{
    for (size_t i = 0; i < slot_count; i++) {
        if (slots[i].total) {
            hvd_tensor_drop(slots[i].place);
            *slots[i].place = slots[i].total;
        }
    }
    slot_count = 0;
    sends_early = false;
}

bool hvd_reducer_finish(void)
{
    NO_GRAD;
    uint64_t before = hvd_training.gradients;
    while (run_round())
        hvd_ok(hvd_gradients_begin((int64_t)slot_count, false));
    hvd_reducer_give_back();
    return hvd_training.gradients != before;
}

void hvd_reducer_flush(void)
{
    HvdPass pass = {0};
    if (!hvd_step_flush(&pass))
        return;
    hvd_reducer_begin(&pass, false);
    hvd_reducer_finish();
}

void hvd_reducer_sum_returned(const HvdPass *pass, const HvdVector *inputs, const HvdVector *found)
{
    reset(pass, hvd_tensors_count(inputs));
    must_copy = true;
    for (size_t i = 0; i < hvd_tensors_count(inputs); i++) {
        HvdKnown *known = hvd_known_find(hvd_tensors(inputs)[i]);
        if (known && hvd_known_is_shared(known))
            add_slot(known, &hvd_tensors(found)[i], NULL);
    }
    hvd_ok(hvd_gradients_begin((int64_t)slot_count, false));
    hvd_reducer_finish();
}
