/* Warns of losses that mean something else on a slice.
 *
 * In a new loader's first passes, we ask autograd for the weight of each loss and each sum() in what the
 * program calls backward on. A sum() over the batch is right only if it is part of a mean, and so weighs more
 * on a slice. A loss of libtorch's already stands for the whole batch, and is right only if its weight stays.
 */
#include "intercept/libtorch/internal.h"

enum { MOST_PLACES = 64, PASSES = 6 };

typedef struct {
    uint64_t site;
    double weight, count;   /* on a whole batch */
    uint64_t suspect_since; /* a pass, or 0 */
    uint64_t pass;
    int64_t calls; /* in that pass */
} Place;

static Place places[MOST_PLACES];
static size_t place_count;
static uint64_t until;

void hvd_survey_start(size_t whole_batches)
{
    until = hvd_training.passes + whole_batches + PASSES;
}

bool hvd_survey_is_on(void)
{
    return hvd_training.passes < until && hvd_policy.follows_losses &&
           hvd_policy.partition == HVD_PARTITION_SLICE;
}

static bool is_near(double a, double b)
{
    return a / b > 0.99 && a / b < 1.01;
}

/* A loss for each sample, added up, is a sum() by another name. */
static bool is_sum_by_loop(const HvdTerm *term, Place *place)
{
    place->calls = place->pass == hvd_training.passes ? place->calls + 1 : 1;
    place->pass = hvd_training.passes;
    return !term->is_bare && !term->loss.is_sum && term->loss.rows <= 1 && place->calls > 1 &&
           hvd_is_slice_size(place->calls);
}

void hvd_survey_term(const HvdTerm *term, double weight)
{
    size_t at = 0, known = place_count < MOST_PLACES ? place_count : MOST_PLACES;
    while (at < known && places[at].site != term->loss.site)
        at++;
    if (at == known && !term->divided && weight != 0)
        places[place_count++ % MOST_PLACES] =
            (Place){.site = term->loss.site, .weight = weight, .count = term->sizes[1]};
    if (at == known || !term->divided || weight == 0)
        return;
    bool by_loop = is_sum_by_loop(term, &places[at]);
    if (!by_loop && is_near(term->sizes[1], places[at].count))
        return;
    double growth = weight / places[at].weight, part = term->sizes[1] / places[at].count;
    bool is_wrong =
        term->is_bare || by_loop ? is_near(growth, 1) : is_near(growth, part) || is_near(growth, 1 / part);
    /* A weight that the program ramps up may fit once. */
    uint64_t since = places[at].suspect_since;
    places[at].suspect_since = !is_wrong ? 0 : since ? since : hvd_training.passes;
    if (!is_wrong || !since || since == hvd_training.passes)
        return;
    if (term->is_bare || by_loop)
        hvd_doubt_loss(HVD_DOUBT_SUM);
    else
        hvd_doubt_loss(term->loss.is_sum ? HVD_DOUBT_DIVISOR : HVD_DOUBT_FACTOR);
}
