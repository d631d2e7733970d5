/* Compares two runs' weights and gradients, step by step.
 *
 * No fixed tolerance would do, because training amplifies rounding in two ways. If the weights differ by a
 * fraction d (the drift), a fraction d of the activations crosses a ReLU's threshold, which changes a
 * gradient by about sqrt(d). And Adam moves a weight by a full step whatever the size of its gradient, so if
 * the gradient is mostly rounding error, the two runs may move the weight opposite ways. So a gradient's
 * tolerance grows with the measured drift, and a weight's with the errors that its own gradients have had. A
 * real fault cannot hide in these tolerances: it first shows while the weights are still equal. */
#include "launch/verify/verify.h"
#include "shim/base/log.h"

#include <math.h>
#include <search.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* A loss that is twice or half what it should be gives an error of 0.5, and must fail at any step. */
#define LARGEST_TOLERANCE 0.4
/* Deep networks with batch norm have shown errors of up to 7 times the square root of their drift. */
#define DRIFT_FACTOR 12
/* A gradient that passes with an error above this fraction of its own norm is only rounding noise. */
#define ALL_NOISE 0.3

/* One activation that rounds to the other side of a ReLU changes a small network's gradient by a few percent.
 * That is rare in one step but likely over many, so later steps get a wider tolerance.
 *
 * The rounding error of a sum depends on its terms, which may cancel. So `floor` times the element size of
 * the step's largest gradient is added to each gradient's element size. */
static const struct {
    double epsilon, tolerance, later_tolerance, floor;
} precisions[] = {
    [HVD_PRECISION_F64] = {0x1p-52, 1e-6, 1e-6, 0.03},
    [HVD_PRECISION_F32] = {0x1p-23, 0.02, 0.05, 0.03},
    [HVD_PRECISION_F16] = {0x1p-10, 0.05, 0.07, 0.1},
    [HVD_PRECISION_BF16] = {0x1p-7, 0.1, 0.1, 0.2},
};

/* What is remembered of a tensor's samples from step to step. */
typedef struct {
    char name[HVD_RECORD_NAME_BYTES];
    int64_t count;
    bool has_weights, is_trained, is_noise;
    double travel; /* the lengths of its updates, added up */
    double weights[2][HVD_RECORD_SAMPLES];
    double doubt[HVD_RECORD_SAMPLES]; /* the largest relative error that an element's gradient has had */
    double slack[HVD_RECORD_SAMPLES]; /* how far apart those errors may have moved the element */
} History;

typedef struct {
    FILE *file;
    HvdTensorRecord *at; /* the records of the current step, and then the first of the next */
    size_t count, room;
    bool has_next;
} Reader;

typedef struct {
    const HvdTensorRecord *of[2];
    History *history;
} Pair;

typedef struct {
    HvdComparison *result;
    void *histories;
    Pair *pairs;
    size_t count;
    int step;
    double tolerance;    /* of the latest gradients */
    double noise_offset; /* the furthest that rounding alone has moved a weight */
} Comparer;

double hvd_tolerance(HvdPrecision precision)
{
    return precisions[precision].tolerance;
}

/* Reads one step's records. At the end of the file the count is 0. Returns false if memory has run out. */
static bool read_step(Reader *reader)
{
    if (reader->has_next)
        reader->at[0] = reader->at[reader->count];
    for (reader->count = reader->has_next;; reader->count++) {
        if (reader->count == reader->room) {
            HvdTensorRecord *more = reallocarray(reader->at, 2 * reader->room + 16, sizeof *more);
            if (!more)
                return false;
            reader->at = more;
            reader->room = 2 * reader->room + 16;
        }
        HvdTensorRecord *record = &reader->at[reader->count];
        reader->has_next = reader->file && fread(record, sizeof *record, 1, reader->file) == 1;
        if (!reader->has_next || record->step != reader->at->step)
            return true;
    }
}

__attribute__((format(printf, 3, 4))) static bool differ(const Comparer *it, const HvdTensorRecord *record,
                                                         const char *format, ...)
{
    char *text = it->result->finding;
    bool is_gradient = record->kind == HVD_RECORD_GRADIENT;
    int used = snprintf(text, HVD_FINDING_BYTES, "%s step %d, %s%s ", is_gradient ? "in" : "before", it->step,
                        is_gradient ? "the gradient of " : "", record->name);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, (size_t)(HVD_FINDING_BYTES - used), format, arguments);
    va_end(arguments);
    return false;
}

static const HvdTensorRecord *find(const Reader *reader, const HvdTensorRecord *wanted, size_t hint)
{
    for (size_t i = 0; i < reader->count; i++) {
        const HvdTensorRecord *record = &reader->at[(hint + i) % reader->count];
        if (record->kind == wanted->kind && !strcmp(record->name, wanted->name))
            return record;
    }
    return NULL;
}

static int order_by_name(const void *a, const void *b)
{
    return strcmp(a, b);
}

static History *history_of(Comparer *it, const HvdTensorRecord *record)
{
    History **found = tfind(record->name, &it->histories, order_by_name);
    History *history = found ? *found : hvd_allocate(1, sizeof *history);
    if (history && (!found || history->count != record->count)) {
        *history = (History){.count = record->count};
        memcpy(history->name, record->name, sizeof history->name);
    }
    if (history && !found && !tsearch(history, &it->histories, order_by_name)) {
        free(history);
        return NULL;
    }
    return history;
}

static bool pair_up(Comparer *it, const Reader readers[2])
{
    it->count = 0;
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < readers[side].count; i++) {
            const HvdTensorRecord *record = &readers[side].at[i], *twin = find(&readers[!side], record, i);
            if (!twin && record->kind == HVD_RECORD_GRADIENT && !record->squares && !record->not_finite)
                continue; /* a zero gradient is the same as none */
            if (!twin)
                return differ(it, record, "exists only %s", side ? "on the ranks" : "alone");
            if (twin->count != record->count)
                return differ(it, record, "has %lld elements alone, and %lld on the ranks",
                              (long long)record->count, (long long)twin->count);
            if (!side && record->count)
                it->pairs[it->count++] = (Pair){{record, twin}, NULL};
        }
    }
    return true;
}

#define EACH_PAIR(pair, of_gradients)                                        \
    for (const Pair *pair = it->pairs; pair < it->pairs + it->count; pair++) \
        if ((pair->of[0]->kind == HVD_RECORD_GRADIENT) == (of_gradients))

static double distance(const double *a, const double *b, int count)
{
    double squares = 0;
    for (int i = 0; i < count; i++)
        squares += (a[i] - b[i]) * (a[i] - b[i]);
    return sqrt(squares);
}

static double distance_of(const Pair *pair)
{
    const HvdTensorRecord *a = pair->of[0], *b = pair->of[1];
    return a->count <= HVD_RECORD_SAMPLES ? distance(a->samples, b->samples, HVD_RECORD_SAMPLES)
                                          : distance(a->buckets, b->buckets, HVD_RECORD_BUCKETS);
}

static double norm_of(const Pair *pair)
{
    return sqrt(MAX(pair->of[0]->squares, pair->of[1]->squares));
}

static bool are_finite_alike(const Comparer *it, const Pair *pair)
{
    if (!pair->of[0]->not_finite == !pair->of[1]->not_finite)
        return true;
    return differ(it, pair->of[0], "has infinities or NaNs only %s",
                  pair->of[0]->not_finite ? "alone" : "on the ranks");
}

static void follow_update(Comparer *it, const Pair *pair)
{
    History *history = pair->history;
    double longest = 0;
    for (int side = 0; history->has_weights && side < 2; side++)
        for (int i = 0; i < HVD_RECORD_SAMPLES; i++)
            longest = MAX(longest, fabs(pair->of[side]->samples[i] - history->weights[side][i]));
    if (history->has_weights)
        history->travel += distance(pair->of[0]->samples, history->weights[0], HVD_RECORD_SAMPLES);
    for (int i = 0; i < HVD_RECORD_SAMPLES; i++) {
        history->slack[i] += 2 * longest * MIN(1, 4 * history->doubt[i]);
        if (history->is_noise)
            it->noise_offset = MAX(it->noise_offset, fabs(pair->of[0]->samples[i] - pair->of[1]->samples[i]));
    }
    for (int side = 0; side < 2; side++)
        memcpy(history->weights[side], pair->of[side]->samples, sizeof *history->weights);
    history->has_weights = true;
}

/* A trained tensor is judged relative to its updates, which are much smaller than its values. Any other
 * tensor, such as a running mean, is judged like a gradient, with an allowance for a bias that rounding has
 * moved. */
static bool compare_weights(const Comparer *it, const Pair *pair, double tolerance)
{
    static const double zeros[HVD_RECORD_SAMPLES];
    const History *history = pair->history;
    const double *a = pair->of[0]->samples, *b = pair->of[1]->samples;
    double excess = 0, size = distance(a, zeros, HVD_RECORD_SAMPLES);
    for (int i = 0; i < HVD_RECORD_SAMPLES; i++) {
        double beyond = fabs(a[i] - b[i]) - (history->is_trained ? history->slack[i] : 2 * it->noise_offset);
        excess += beyond > 0 ? beyond * beyond : 0;
    }
    /* Initial weights may come from a matrix factorisation, whose rounding depends on the thread count. */
    double epsilon = precisions[pair->of[0]->precision].epsilon;
    double allowed = size * MAX(epsilon, MIN(256 * epsilon, 1e-4));
    if (history->is_trained)
        allowed += it->tolerance * history->travel;
    else if (pair->of[0]->kind == HVD_RECORD_BUFFER || history->travel)
        allowed += tolerance * (size + history->travel) + 8 * epsilon * sqrt(HVD_RECORD_SAMPLES);
    if (sqrt(excess) <= allowed)
        return are_finite_alike(it, pair);
    double gap = distance(a, b, HVD_RECORD_SAMPLES);
    if (history->is_trained && history->travel)
        return differ(it, pair->of[0], "differs by %.3g%% of its updates, though its gradients were equal",
                      100 * gap / history->travel);
    return differ(it, pair->of[0], "differs by %.3g%%",
                  100 * gap / MAX(size, distance(b, zeros, HVD_RECORD_SAMPLES)));
}

/* The relative distance between the runs' weights. It skips tensors whose gradient is only rounding noise,
 * because those do not affect the loss however far they move. */
static double find_drift(const Comparer *it)
{
    double gaps = 0, squares = 0;
    EACH_PAIR (pair, false) {
        if (pair->history->is_trained && !pair->history->is_noise) {
            gaps += distance_of(pair) * distance_of(pair);
            squares += norm_of(pair) * norm_of(pair);
        }
    }
    return squares ? sqrt(gaps / squares) : 0;
}

static void follow_gradient(Comparer *it, const Pair *pair)
{
    History *history = pair->history;
    if (norm_of(pair))
        history->is_noise = distance_of(pair) > ALL_NOISE * norm_of(pair);
    it->result->tensors += !history->is_trained;
    history->is_trained = true;
    for (int i = 0; i < HVD_RECORD_SAMPLES; i++) {
        double a = pair->of[0]->samples[i], b = pair->of[1]->samples[i];
        if (a != b)
            history->doubt[i] = MAX(history->doubt[i], fabs(a - b) / MAX(fabs(a), fabs(b)));
    }
}

static double element_size_of(const Pair *pair)
{
    return norm_of(pair) / sqrt((double)pair->of[0]->count);
}

static bool compare_gradients(Comparer *it, double scale)
{
    double squares[2] = {0};
    const Pair *largest = NULL;
    EACH_PAIR (pair, true) {
        if (!are_finite_alike(it, pair))
            return false;
        if (pair->of[0]->not_finite)
            return true; /* a loss scaler skips such a step, so its other values mean nothing */
        largest = !largest || norm_of(pair) > norm_of(largest) ? pair : largest;
        squares[0] += pair->of[0]->squares;
        squares[1] += pair->of[1]->squares;
    }
    EACH_PAIR (pair, true) {
        double size = norm_of(pair) +
                      precisions[it->result->precision].floor * scale * sqrt((double)pair->of[0]->count);
        double error = size ? distance_of(pair) / size : 0;
        if (error > it->tolerance)
            return differ(
                it, pair->of[0],
                "differs by %.3g%%, where rounding explains %.3g%%. Its norm is %.6g alone, and %.6g on "
                "the ranks",
                100 * distance_of(pair) / norm_of(pair), 100 * it->tolerance * size / norm_of(pair),
                sqrt(pair->of[0]->squares), sqrt(pair->of[1]->squares));
        it->result->largest_error = MAX(it->result->largest_error, error);
        follow_gradient(it, pair);
    }
    /* Rounding errors barely change the total norm, so a tighter tolerance on it finds a wrong factor. */
    double alone = sqrt(squares[0]), ranks = sqrt(squares[1]);
    if (largest && it->step == 1 &&
        fabs(alone - ranks) > hvd_tolerance(it->result->precision) / 10 * MAX(alone, ranks))
        return differ(it, largest->of[0], "and the others have a norm of %.6g alone, and %.6g on the ranks",
                      alone, ranks);
    return true;
}

/* Compares the weights that the last step left, and this step's gradients. Returns whether to continue. */
static bool compare_step(Comparer *it, bool has_gradients)
{
    HvdComparison *result = it->result;
    double scale = 0; /* the element size of the largest gradient */
    EACH_PAIR (pair, true)
        scale = MAX(scale, element_size_of(pair));
    /* Ignore the precision of tiny gradients: what is left when terms cancel is inexact in any type. */
    EACH_PAIR (pair, true)
        if (element_size_of(pair) >= scale / 1000)
            result->precision = MAX(result->precision, (HvdPrecision)pair->of[0]->precision);
    EACH_PAIR (pair, false)
        follow_update(it, pair);
    double drift = result->drifts[it->step] = find_drift(it);
    double beyond_last_bit = MAX(0, drift - precisions[result->precision].epsilon);
    double least =
        it->step == 1 ? hvd_tolerance(result->precision) : precisions[result->precision].later_tolerance;
    double tolerance = least + DRIFT_FACTOR * sqrt(beyond_last_bit) + result->largest_error;
    EACH_PAIR (pair, false)
        if (!compare_weights(it, pair, tolerance))
            return false;
    result->has_drifted = has_gradients && tolerance > LARGEST_TOLERANCE;
    it->tolerance = tolerance;
    if (!has_gradients || result->has_drifted || !compare_gradients(it, scale))
        return false;
    result->steps++;
    /* If the program ends here, its last lines come from weights that are not recorded. */
    result->drifts[it->step + 1] = 4 * drift + result->largest_error / 100;
    return true;
}

/* Returns 1 to go on, 0 to stop, and -1 if memory has run out. */
static int advance(Comparer *it, Reader readers[2], int most_steps, bool was_stopped)
{
    it->step++;
    if (!read_step(&readers[0]) || !read_step(&readers[1]))
        return -1;
    if (!readers[0].count != !readers[1].count)
        snprintf(it->result->finding, HVD_FINDING_BYTES, "after step %d, the program trains on only %s",
                 it->step - 1, readers[0].count ? "alone" : "on the ranks");
    if (!readers[0].count || !readers[1].count)
        return 0;
    free(it->pairs);
    if (!(it->pairs = hvd_allocate(readers[0].count, sizeof *it->pairs)))
        return -1;
    if (!pair_up(it, readers))
        return 0;
    for (Pair *pair = it->pairs; pair < it->pairs + it->count; pair++)
        if (!(pair->history = history_of(it, pair->of[0])))
            return -1;
    return compare_step(it, it->step <= most_steps && (readers[0].has_next || !was_stopped));
}

bool hvd_tensors_compare(const HvdRun *reference, const HvdRun *other, int most_steps, HvdComparison *result)
{
    *result = (HvdComparison){.drifts = result->drifts};
    Comparer it = {.result = result};
    Reader readers[] = {{.file = hvd_run_open(reference, HVD_TENSORS_FILE)},
                        {.file = hvd_run_open(other, HVD_TENSORS_FILE)}};
    bool was_stopped = hvd_run_rank_record(reference, 0).state != HVD_RUN_GOES_ON;
    int outcome = 1;
    while (outcome > 0)
        outcome = advance(&it, readers, most_steps, was_stopped);
    for (int side = 0; side < 2; side++) {
        if (readers[side].file)
            fclose(readers[side].file);
        free(readers[side].at);
    }
    free(it.pairs);
    tdestroy(it.histories, free);
    return outcome == 0;
}
