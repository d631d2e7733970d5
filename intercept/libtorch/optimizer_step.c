/* libtorch's optimizers: their parameters, the learning rate's factor, and Adasum. */
#include "intercept/libtorch/internal.h"

#include <stdlib.h>

typedef struct {
    void *optimizer;
    size_t group_bytes;
    int64_t steps;
} Optimizer;

typedef struct {
    double (*get)(void *options);
    void (*set)(void *options, double rate);
} Rate;

/* What a step has to put back or finish. */
typedef struct {
    const Optimizer *known;
    Rate rate;
    double *rates;
    Tensor *before;
    size_t before_count;
} Step;

static Optimizer *optimizers;
static size_t optimizer_count;
static uint64_t steps_in_batch, most_steps; /* in any batch since the last optimizer was made */

static Optimizer *find(void *optimizer)
{
    for (size_t i = optimizer_count; i--;)
        if (optimizers[i].optimizer == optimizer)
            return &optimizers[i];
    optimizers = hvd_torch_grow(optimizers, optimizer_count, sizeof *optimizers);
    /* One that the program has moved has groups like any other's. */
    optimizers[optimizer_count] = (Optimizer){optimizer, optimizer_count ? optimizers->group_bytes : 0, 0};
    return &optimizers[optimizer_count++];
}

static size_t group_count(const Optimizer *known)
{
    return known->group_bytes
               ? HVD_VECTOR_LENGTH(hvd_torch.groups(known->optimizer), char) / known->group_bytes
               : 0;
}

static void *group_at(const Optimizer *known, size_t index)
{
    return (char *)hvd_torch.groups(known->optimizer)->begin + index * known->group_bytes;
}

#define EACH_PARAMETER(parameter, known)                                                    \
    for (size_t group = 0; group < group_count(known); group++)                             \
        for (Tensor *parameter = hvd_torch.group_parameters(group_at(known, group))->begin; \
             parameter != hvd_torch.group_parameters(group_at(known, group))->end; parameter++)

HVD_HOOK(void, hvd_add_group, "_ZN5torch5optim9Optimizer15add_param_groupERKNS0_19OptimizerParamGroupE",
         void *optimizer, const void *added)
{
    bool follows = hvd_torch_must_follow();
    size_t before = follows ? HVD_VECTOR_LENGTH(hvd_torch.groups(optimizer), char) : 0;
    REAL(hvd_add_group)(optimizer, added);
    if (!follows)
        return;
    UNSEEN;
    Optimizer *known = find(optimizer);
    known->group_bytes = HVD_VECTOR_LENGTH(hvd_torch.groups(optimizer), char) - before;
    known->steps = before ? known->steps : 0;
    EACH_PARAMETER (parameter, known)
        hvd_known_add(*parameter, HVD_PARAMETER);
    hvd_trainer.has_optimizer = true;
    most_steps = steps_in_batch = 0;
    hvd_known_equalise(false);
    hvd_random_use_own(false);
}

void hvd_optimizers_note_batch(void)
{
    most_steps = steps_in_batch > most_steps ? steps_in_batch : most_steps;
    steps_in_batch = 0;
}

/* Only for the step, so that schedulers and checkpoints keep the program's own rate. */
static void scale_rates(Step *step)
{
    size_t groups = group_count(step->known);
    double *rates = hvd_torch_grow(NULL, groups, sizeof *rates);
    for (size_t i = 0; i < groups; i++)
        rates[i] = step->rate.get(hvd_torch.group_options(group_at(step->known, i)));
    step->rates = rates;
    Optimizer *known = find(step->known->optimizer);
    double factor = hvd_step_optimizer(hvd_digest(0, rates, groups * sizeof *rates), known->steps++);
    for (size_t i = 0; factor != 1 && i < groups; i++)
        step->rate.set(hvd_torch.group_options(group_at(known, i)), rates[i] * factor);
}

static void end_step(Step *step)
{
    for (size_t i = 0; step->rates && i < group_count(step->known); i++)
        step->rate.set(hvd_torch.group_options(group_at(step->known, i)), step->rates[i]);
    while (step->before_count)
        hvd_tensor_drop(&step->before[--step->before_count]);
    free(step->before);
    free(step->rates);
}

static void combine_change(Tensor parameter, Tensor before)
{
    NO_GRAD;
    if (!hvd_tensor_is_real(parameter))
        hvd_torch_refuse("op = adasum in [optimizer] needs real parameters in a libtorch program");
    OWNED Tensor change = hvd_tensor_converted(
        parameter, hvd_tensor_type(parameter) == TORCH_DOUBLE ? TORCH_DOUBLE : TORCH_FLOAT);
    hvd_tensor_add(change, before, -1);
    HvdArray array = hvd_tensor_array(change);
    hvd_ok(hvd_adasum(&array));
    hvd_tensor_add(change, before, 1);
    hvd_torch.copy_(&parameter, &change, false);
}

static void check_followed(const Optimizer *known)
{
    bool has_unseen = false;
    if (!hvd_training.passes) {
        EACH_PARAMETER (parameter, known)
            has_unseen |= hvd_defined(*hvd_torch.gradient(*parameter)) != NULL;
    }
    hvd_ok(hvd_check_step(hvd_trainer.in_backward, has_unseen));
}

typedef Tensor *StepFunction(Tensor *loss, void *optimizer, HvdFunction *closure);

static Tensor *take_step(StepFunction *real, Rate rate, Tensor *loss, void *optimizer, HvdFunction *closure)
{
    if (!hvd_torch_must_follow())
        return real(loss, optimizer, closure);
    UNSEEN;
    Optimizer known = *find(optimizer); /* a closure might make another, and move the list */
    HVD_FINALLY(end_step) Step step = {.known = &known, .rate = rate};
    if (closure->manage && hvd_policy.defers_sums && !hvd_trainer.shards)
        hvd_torch_refuse("an optimizer with a closure needs backward_passes_per_step = 1 in [optimizer]");
    check_followed(&known);
    hvd_exchange_flush();
    scale_rates(&step);
    if (hvd_policy.adasum) {
        EACH_PARAMETER (parameter, &known) {
            step.before = hvd_torch_grow(step.before, step.before_count, sizeof(Tensor));
            step.before[step.before_count++] =
                hvd_torch.requires_grad(*parameter)
                    ? hvd_tensor_converted(*parameter, hvd_tensor_type(*parameter))
                    : NULL;
        }
    }
    {
        SEEN;
        real(loss, optimizer, closure);
    }
    size_t index = 0;
    if (hvd_policy.adasum) {
        EACH_PARAMETER (parameter, &known)
            if (index < step.before_count && step.before[index++])
                combine_change(*parameter, step.before[index - 1]);
    }
    hvd_trainer.phase = (uint64_t)(find(optimizer) - optimizers) * HVD_PHASES;
    hvd_trainer.has_stepped = true;
    hvd_trainer.batches += !hvd_trainer.has_sampler;
    /* What follows the batch's last step, such as noise on the weights, must be the same on all ranks. */
    if (++steps_in_batch >= most_steps || hvd_trainer.last_batch)
        hvd_random_use_own(false);
    return loss;
}

#define OPTIMIZER(function, name, options)                                                                  \
    HVD_HOOK(Tensor *, function, "_ZN5torch5optim" name "4stepESt8functionIFN2at6TensorEvEE", Tensor *loss, \
             void *optimizer, HvdFunction *closure)                                                         \
    {                                                                                                       \
        static void *_Atomic get, *_Atomic set;                                                             \
        Rate rate = {hvd_symbol_real(&get, "_ZNK5torch5optim" options "6get_lrEv"),                         \
                     hvd_symbol_real(&set, "_ZN5torch5optim" options "6set_lrEd")};                         \
        return take_step(REAL(function), rate, loss, optimizer, closure);                                   \
    }

OPTIMIZER(hvd_sgd_step, "3SGD", "10SGDOptions")
OPTIMIZER(hvd_adam_step, "4Adam", "11AdamOptions")
OPTIMIZER(hvd_adamw_step, "5AdamW", "12AdamWOptions")
OPTIMIZER(hvd_rmsprop_step, "7RMSprop", "14RMSpropOptions")
OPTIMIZER(hvd_adagrad_step, "7Adagrad", "14AdagradOptions")
OPTIMIZER(hvd_lbfgs_step, "5LBFGS", "12LBFGSOptions")
