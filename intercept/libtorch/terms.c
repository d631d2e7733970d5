/* What the program makes of its losses. A summed one stands for the whole batch, so dividing it by
 * `x.size(0)`, which counts one slice, needs care. Autograd tells how much of each loss a number holds. */
#include "intercept/libtorch/internal.h"

#include <stdlib.h>

enum { MOST_TERMS = 4096, MOST_WHOLE_TERMS = 32, MOST_LEFT_OVER = 1024 };

static HvdTerm *terms;
static size_t term_count;

/* Each keeps its graph alive, and a program may evaluate with gradients on. Only a sum over a slice must wait
 * for its backward pass, however many batches later that comes. */
static void make_room(void)
{
    size_t whole = 0, kept = 0;
    for (size_t i = 0; i < term_count; i++)
        whole += !terms[i].divided;
    for (HvdTerm *term = terms; term != terms + term_count; term++) {
        bool is_stale = term->delivery + 1 < hvd_trainer.deliveries;
        if (term->divided ? is_stale && (!term->loss.is_total || term->is_left_over)
                          : whole-- >= MOST_WHOLE_TERMS || is_stale)
            hvd_tensor_drop(&term->tensor);
        else
            terms[kept++] = *term;
    }
    term_count = kept;
    if (term_count == MOST_TERMS)
        hvd_torch_refuse("the program computes more than 4096 losses for one backward pass");
    terms = hvd_torch_grow(terms, term_count, sizeof *terms);
}

void hvd_terms_add(HvdTerm term)
{
    if (!hvd_trainer.has_sampler || hvd_policy.partition != HVD_PARTITION_SLICE)
        return;
    make_room();
    hvd_tensor_share(term.tensor);
    term.divided = hvd_trainer.divided;
    term.delivery = hvd_trainer.deliveries;
    terms[term_count++] = term;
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
                     &(HvdVector){list, list + term_count, list + term_count}, &(HvdVector){0},
                     HVD_OPTIONAL_TRUE, false, true);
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
        if (!terms[i].is_bare && slope(&slopes, i) != 0)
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
    return hvd_torch_follows() && !hvd_trainer.in_backward && has_total() && hvd_tensor_is_number(number) &&
           hvd_torch.requires_grad(number) && hvd_torch.grad_enabled();
}

/* The quotient that one process would have, or NULL if that is the plain one. */
static Tensor divide(Tensor number, double divisor, bool is_number)
{
    HVD_FINALLY(hvd_tensor_list_free) HvdVector slopes = slopes_of(number);
    HvdDivisor division = {.is_number = is_number, .rest = hvd_number(number), .divisor = divisor};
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
    division.site = hvd_torch_site();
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
    return divide(number, hvd_scalar_value(divisor), true);
}

static Tensor by_tensor(Tensor number, const Tensor *divisor)
{
    if (!divides_loss(number) || !hvd_tensor_is_plain(*divisor) || hvd_tensor_count(*divisor) != 1 ||
        hvd_torch.requires_grad(*divisor))
        return NULL;
    UNSEEN;
    return divide(number, hvd_number(*divisor), false);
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
    if (!hvd_torch_follows() || !hvd_survey_is_on() || hvd_trainer.in_backward ||
        !hvd_tensor_is_number(*result) || !hvd_torch.requires_grad(*result))
        return result;
    UNSEEN;
    OWNED Tensor sum = *result;
    *result = hvd_tensor_times(sum, 1); /* the program may change its own in place */
    hvd_terms_add((HvdTerm){.tensor = sum,
                            .loss.site = hvd_torch_site(),
                            .sizes[1] = (double)hvd_tensor_count(*input),
                            .is_bare = true});
    return result;
}

void hvd_terms_spend(Tensor loss, bool keeps_graph)
{
    bool surveys = hvd_survey_is_on();
    HVD_FINALLY(hvd_tensor_list_free) HvdVector slopes = slopes_of(surveys || has_total() ? loss : NULL);
    size_t kept = 0;
    for (size_t i = 0; i < term_count; i++) {
        if (surveys)
            hvd_survey_term(&terms[i], slope(&slopes, i));
        bool is_intact = keeps_graph || (slopes.begin && !hvd_defined(((Tensor *)slopes.begin)[i]));
        terms[i].is_left_over = true;
        if (is_intact && terms[i].loss.is_total && term_count - i <= MOST_LEFT_OVER)
            terms[kept++] = terms[i];
        else
            hvd_tensor_drop(&terms[i].tensor);
    }
    term_count = kept;
}
