/* libtorch's loss operators with plain batches: each gives the value for the batches of all ranks. */
#include "intercept/libtorch/internal.h"

#include <sys/param.h>

enum { NO_REDUCTION, MEAN, SUM };
enum { WORDS = 9 };
static const double ROUNDING = 2e-2; /* of a loss, in any precision */

/* Whatever its signature, an operator's arguments are among these registers and stack slots. */
#define PARAMETERS                                                                                   \
    Tensor *result, void *a, void *b, void *c, void *d, void *e, void *f, void *g, void *h, void *i, \
        double x, double y, double z

typedef Tensor *Operator(PARAMETERS);

typedef struct {
    Operator *real;
    void *words[WORDS]; /* the input and the target come first */
    double reals[3];
    size_t reduction_at;
    bool by_class; /* the weights precede the reduction, and the ignored index follows it */
} Call;

static Tensor *run(Tensor *result, const Call *call)
{
    void *const *w = call->words;
    return call->real(result, w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], call->reals[0],
                      call->reals[1], call->reals[2]);
}

static double count_classes(const Call *call, Tensor target)
{
    Tensor given = hvd_optional_value(call->words[call->reduction_at - 1]);
    int64_t ignored = *(int64_t *)call->words[call->reduction_at + 1];
    OWNED Tensor labels = hvd_tensor_converted(target, TORCH_LONG);
    OWNED Tensor wide = given ? hvd_tensor_converted(given, TORCH_DOUBLE) : NULL;
    const double *weights = wide ? hvd_tensor_array(wide).data : NULL;
    const int64_t *label = hvd_tensor_array(labels).data;
    double total = 0;
    for (int64_t left = hvd_tensor_count(labels); left--; label++)
        total += *label == ignored ? 0 : weights ? weights[*label] : 1;
    return total;
}

/* What the mean divides by, or something in proportion to it. */
static double count_terms(const Call *call, Tensor input, Tensor target)
{
    if (call->by_class && !hvd_tensor_is_real(target))
        return count_classes(call, target);
    return (double)MAX(hvd_tensor_count(input), call->reduction_at > 4 ? 0 : hvd_tensor_count(target));
}

/* A loss that every rank computes whole may round differently on each GPU, and a scheduler may branch on it.
 * Rank 0 may also evaluate alone. */
static void take_from_rank_0(Tensor loss, Tensor target)
{
    static int64_t site;
    if (!site)
        site = hvd_ok(hvd_site_open("a loss without a gradient"));
    double own = hvd_number(loss), theirs = own;
    if (!hvd_ok(hvd_readings_differ(hvd_digest(0, &own, sizeof own), sizeof own, site)) ||
        !hvd_ok(hvd_distribute_agree(hvd_tensor_digest(0, target))))
        return;
    hvd_ok(hvd_distribute_broadcast(&theirs, sizeof theirs));
    if (__builtin_fabs(theirs - own) <= ROUNDING * __builtin_fabs(theirs))
        hvd_number_overwrite(loss, theirs);
}

static void combine(Tensor *result, Call *call)
{
    Tensor input = *(Tensor *)call->words[0], target = *(Tensor *)call->words[1];
    bool has_gradient = hvd_torch.requires_grad(*result);
    bool is_sum = (intptr_t)call->words[call->reduction_at] == SUM;
    if (!has_gradient && !hvd_trainer.divided) {
        /* Equal targets do not prove equal inputs where each rank has data of its own. */
        if (hvd_tensor_is_on_gpu(*result) && !hvd_ranks_own_data())
            take_from_rank_0(*result, target);
        return;
    }
    if (has_gradient)
        hvd_input_report(input, target);
    HvdLoss loss = {
        .has_gradient = has_gradient,
        .value = hvd_number(*result),
        .terms = is_sum ? 1 : count_terms(call, input, target),
    };
    if (!hvd_ok(hvd_loss_combine(&loss)))
        return;
    if (!loss.terms) { /* a mean of no terms is NaN, and its gradient may be too */
        hvd_tensor_drop(result);
        memcpy(&call->words[call->reduction_at], &(intptr_t){SUM}, sizeof(intptr_t));
        run(result, call);
    }
    OWNED Tensor own = *result;
    *result = hvd_tensor_times(own, loss.factor);
    hvd_number_overwrite(*result, loss.value);
}

static Tensor *compute(Tensor *result, Call *call)
{
    if (!hvd_torch_follows() || hvd_trainer.in_backward || hvd_trainer.shards)
        return run(result, call);
    UNSEEN; /* one loss may call another */
    run(result, call);
    if ((intptr_t)call->words[call->reduction_at] != NO_REDUCTION && hvd_tensor_is_number(*result))
        combine(result, call);
    return result;
}

#define NAME(name, rest) OP(name, TENSOR "S4_" rest)
#define BODY(function, reduction_at, by_class)                                                        \
    {                                                                                                 \
        return compute(                                                                               \
            result,                                                                                   \
            &(Call){REAL(function), {a, b, c, d, e, f, g, h, i}, {x, y, z}, reduction_at, by_class}); \
    }
#define LOSS(function, name, rest, reduction_at) \
    HVD_HOOK(Tensor *, function, NAME(name, rest), PARAMETERS) BODY(function, reduction_at, false)
#define WEIGHTED_LOSS(function, name, rest, other_rest, reduction_at, by_class)         \
    HVD_HOOK2(Tensor *, function, NAME(name, rest), NAME(name, other_rest), PARAMETERS) \
    BODY(function, reduction_at, by_class)
#define STD_WEIGHT "RKSt8optionalIS2_E"
#define C10_WEIGHT "RKN3c108optionalIS2_EE"
#define CLASS_LOSS(function, name, rest) \
    WEIGHTED_LOSS(function, name, STD_WEIGHT "lN3c106SymIntE" rest, C10_WEIGHT "lNS5_6SymIntE" rest, 3, true)

/* clang-format off */
CLASS_LOSS(hvd_cross_entropy, "18cross_entropy_loss", "d")
CLASS_LOSS(hvd_nll, "8nll_loss", "")
CLASS_LOSS(hvd_nll_2d, "10nll_loss2d", "")
CLASS_LOSS(hvd_nll_nd, "11nll_loss_nd", "")
WEIGHTED_LOSS(hvd_bce, "20binary_cross_entropy", STD_WEIGHT "l", C10_WEIGHT "l", 3, false)
WEIGHTED_LOSS(hvd_bce_with_logits, "32binary_cross_entropy_with_logits",
              STD_WEIGHT "S8_l", C10_WEIGHT "S9_l", 4, false)
WEIGHTED_LOSS(hvd_multi_margin, "17multi_margin_loss",
              "RKN3c106ScalarES8_" STD_WEIGHT "l", "RKN3c106ScalarES8_RKNS5_8optionalIS2_EEl", 5, false)
LOSS(hvd_mse, "8mse_loss", "l", 2)
LOSS(hvd_l1, "7l1_loss", "l", 2)
LOSS(hvd_smooth_l1, "14smooth_l1_loss", "ld", 2)
LOSS(hvd_huber, "10huber_loss", "ld", 2)
LOSS(hvd_kl, "6kl_div", "lb", 2)
LOSS(hvd_soft_margin, "16soft_margin_loss", "l", 2)
LOSS(hvd_multilabel_margin, "22multilabel_margin_loss", "l", 2)
LOSS(hvd_hinge, "20hinge_embedding_loss", "dl", 2)
LOSS(hvd_ranking, "19margin_ranking_loss", "S4_dl", 3)
LOSS(hvd_cosine, "21cosine_embedding_loss", "S4_dl", 3)
LOSS(hvd_poisson, "16poisson_nll_loss", "bbdl", 4)
LOSS(hvd_triplet, "19triplet_margin_loss", "S4_dddbl", 4)
LOSS(hvd_ctc, "15ctc_loss_Tensor", "S4_S4_llb", 5)
/* The second list does not fit the registers, and so changes places with the argument `blank`. */
LOSS(hvd_ctc_of_lists, "16ctc_loss_IntList", "N3c108ArrayRefIlEES7_llb", 7)
/* clang-format on */
