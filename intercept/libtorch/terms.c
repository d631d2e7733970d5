/* What the program makes of its losses. A summed one stands for the whole batch, so dividing it by
 * `x.size(0)`, which counts one slice, needs care. Autograd tells how much of each loss a number holds. */
#include "intercept/libtorch/internal.h"

#include <stdlib.h>

enum { MOST_TERMS = 4096, KEEP_GRAPH = 0x101 /* an optional<bool> that is true */ };

static HvdTerm *terms;
static size_t term_count;
static bool has_bare_sum;

void hvd_terms_add(HvdTerm term)
{
    /* Without a sampler nothing is sliced, and nothing would tell when to let the graphs go. */
    if (!hvd_trainer.has_sampler)
        return;
    if (term_count == MOST_TERMS && hvd_trainer.divided)
        hvd_torch_refuse("the program computes more than 4096 losses for one backward pass");
    if (term_count == MOST_TERMS)
        return;
    terms = hvd_torch_grow(terms, term_count, sizeof *terms);
    terms[term_count] = term;
    terms[term_count++].tensor = hvd_tensor_share(term.tensor);
}

void hvd_terms_clear(void)
{
    while (term_count)
        hvd_tensor_drop(&terms[--term_count].tensor);
    has_bare_sum = false;
}

static void free_list(Tensor **list)
{
    free(*list);
}

/* The derivative of `number` by each term. It runs only the nodes between the two. */
static HvdVector slopes_of(Tensor number)
{
    HvdVector slopes = {0};
    if (!term_count || !number)
        return slopes;
    HVD_FINALLY(free_list) Tensor *list = hvd_torch_grow(NULL, term_count, sizeof *list);
    for (size_t i = 0; i < term_count; i++)
        list[i] = terms[i].tensor;
    hvd_torch.derive(&slopes, &(HvdVector){&number, &number + 1, &number + 1},
                     &(HvdVector){list, list + term_count, list + term_count}, &(HvdVector){0}, KEEP_GRAPH,
                     false, true);
    return slopes;
}

static double slope(const HvdVector *slopes, size_t index)
{
    Tensor found = slopes->begin ? hvd_defined(((Tensor *)slopes->begin)[index]) : NULL;
    return found ? hvd_number(found) : 0;
}

double hvd_terms_root(Tensor output)
{
    HVD_FINALLY(hvd_tensor_list_free) HvdVector slopes = slopes_of(output);
    for (size_t i = 0; i < term_count; i++)
        if (slope(&slopes, i) != 0)
            return terms[i].loss.root;
    return 1;
}

double hvd_terms_amount(Tensor loss)
{
    HVD_FINALLY(hvd_tensor_list_free) HvdVector slopes = slopes_of(loss);
    double amount = 0;
    for (size_t i = 0; i < term_count; i++)
        amount += slope(&slopes, i) * terms[i].loss.value;
    return amount;
}

static bool has_total(void)
{
    for (size_t i = 0; i < term_count; i++)
        if (terms[i].loss.is_total)
            return true;
    return false;
}

/* Whether the division is of a number that the program may be making its loss from. */
static bool divides_loss(Tensor number)
{
    if (!hvd_torch_follows() || hvd_trainer.in_backward || !hvd_tensor_is_number(number) ||
        !hvd_torch.requires_grad(number) || !hvd_torch.grad_enabled())
        return false;
    has_bare_sum = false;
    return has_total();
}

/* The quotient that one process would have, or NULL if that is the plain one. */
static Tensor divide(Tensor number, double divisor)
{
    HVD_FINALLY(hvd_tensor_list_free) HvdVector slopes = slopes_of(number);
    HvdDivisor division = {.rest = hvd_number(number), .divisor = divisor};
    bool holds_total = false;
    for (size_t i = 0; i < term_count; i++) {
        const HvdTerm *term = &terms[i];
        if (!term->loss.is_total || !hvd_defined(((Tensor *)slopes.begin)[i]))
            continue;
        holds_total = true;
        division.rest -= slope(&slopes, i) * term->loss.value;
        division.counts_slice |=
            divisor == term->loss.terms || divisor == term->sizes[0] || divisor == term->sizes[1];
    }
    if (!holds_total)
        return NULL;
    division.site = hvd_mix(1, ++hvd_trainer.divisions);
    hvd_ok(hvd_loss_divide(&division));
    if (division.divisor == divisor && division.other_divisor == divisor)
        return NULL;
    Tensor quotient = hvd_tensor_times(number, 1 / division.other_divisor);
    for (size_t i = 0; i < term_count; i++)
        if (terms[i].loss.is_total && slope(&slopes, i) != 0)
            hvd_tensor_add(quotient, terms[i].tensor,
                           slope(&slopes, i) * (1 / division.divisor - 1 / division.other_divisor));
    return quotient;
}

static Tensor by_scalar(Tensor number, const Scalar *divisor)
{
    if (!divides_loss(number))
        return NULL;
    UNSEEN;
    return divide(number, hvd_scalar_value(divisor));
}

static Tensor by_tensor(Tensor number, const Tensor *divisor)
{
    if (!divides_loss(number) || !hvd_tensor_is_plain(*divisor) || hvd_tensor_count(*divisor) != 1 ||
        hvd_torch.requires_grad(*divisor))
        return NULL;
    UNSEEN;
    return divide(number, hvd_number(*divisor));
}

#define DIVISIONS(function, name, in_place_name, Divisor, rule)                                       \
    HVD_HOOK(Tensor *, function, name, Tensor *result, const Tensor *number, const Divisor *divisor)  \
    {                                                                                                 \
        return (*result = rule(*number, divisor)) ? result : REAL(function)(result, number, divisor); \
    }                                                                                                 \
    HVD_HOOK(Tensor *, function##_in_place, in_place_name, Tensor *number, const Divisor *divisor)    \
    {                                                                                                 \
        OWNED Tensor quotient = rule(*number, divisor);                                               \
        if (!quotient)                                                                                \
            return REAL(function##_in_place)(number, divisor);                                        \
        hvd_torch.copy_(number, &quotient, false);                                                    \
        return number;                                                                                \
    }

DIVISIONS(hvd_divide_by_scalar, OP("10div_Scalar", TENSOR "RKN3c106ScalarE"),
          OP("11div__Scalar", "RNS_6TensorERKN3c106ScalarE"), Scalar, by_scalar)
DIVISIONS(hvd_divide_by_tensor, OP("10div_Tensor", TENSOR "S4_"), OP("11div__Tensor", "RNS_6TensorERKS2_"),
          Tensor, by_tensor)

HVD_HOOK2(Tensor *, hvd_sum, OP("3sum", TENSOR "St8optionalIN3c1010ScalarTypeEE"),
          OP("3sum", TENSOR "N3c108optionalINS5_10ScalarTypeEEE"), Tensor *result, const Tensor *input,
          int64_t type)
{
    REAL(hvd_sum)(result, input, type);
    if (hvd_torch_follows() && hvd_tensor_is_plain(*input) && hvd_torch.requires_grad(*result))
        has_bare_sum |= hvd_is_slice_size(hvd_tensor_size(*input, 0));
    return result;
}

void hvd_terms_warn(void)
{
    static bool warned;
    if (!has_bare_sum || warned || !hvd_policy.follows_losses)
        return;
    warned = true;
    hvd_replica_warn(
        "the loss seems to hold a sum() over the batch, which is weighted as a mean, and so counts "
        "for less than in one process. If the loss is meant to be a sum, set loss_reduction = sum in "
        "[optimizer]");
}
