#include "shim/engine/autotune/bayes_opt.h"

#include <string.h>

#define SIGNAL 4.0                  /* the prior's variance, for scores with a spread of 1 */
#define UCB_BETA 1.5                /* standard deviations */
#define LENGTH_SCALE 2.0            /* grid steps */
#define CATEGORICAL_CORRELATION 0.2 /* how alike two choices of a switch are */

#define NARROW_WIN 1.02
#define CLEAR_WIN 1.25

enum { CHALLENGERS = 3 };

typedef struct {
    const HvdSearch *search;
    double lower[HVD_MOST_SAMPLES][HVD_MOST_SAMPLES]; /* the Cholesky factor */
    double weights[HVD_MOST_SAMPLES];
} Model;

/* Half of the covariance is additive over the axes, so that a few samples say something about every point. */
static double covariance(const HvdSearch *search, HvdPoint a, HvdPoint b)
{
    double sum = 0, product = 1, axes = 0;
    for (int axis = 0; axis < HVD_AXES; axis++) {
        double distance = (a.at[axis] - b.at[axis]) / LENGTH_SCALE;
        double alike =
            search->is_ordered[axis] || !distance ? 1 / (1 + distance * distance) : CATEGORICAL_CORRELATION;
        sum += search->sizes[axis] > 1 ? alike : 0;
        axes += search->sizes[axis] > 1;
        product *= alike;
    }
    return SIGNAL * (product + (axes ? sum / axes : 1)) / 2;
}

static void solve(const Model *model, double *values, int count)
{
    for (int i = 0; i < count; i++) {
        for (int j = 0; j < i; j++)
            values[i] -= model->lower[i][j] * values[j];
        values[i] /= model->lower[i][i];
    }
}

static double dot(const double *a, const double *b, int count)
{
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static const Model *fit(const HvdSearch *search)
{
    static Model model;
    int count = search->count;
    double mean = 0;
    model.search = search;
    /* Squares, so that the differences among the best points count for more than those among the worst. */
    for (int i = 0; i < count; i++)
        mean += (model.weights[i] = search->scores[i] * search->scores[i]) / count;
    for (int i = 0; i < count; i++)
        model.weights[i] = model.weights[i] / mean - 1;
    double spread = __builtin_sqrt(dot(model.weights, model.weights, count) / count) + 1e-9;
    for (int i = 0; i < count; i++) {
        double *row = model.lower[i];
        for (int j = 0; j < i; j++)
            row[j] = covariance(search, search->points[i], search->points[j]);
        solve(&model, row, i);
        row[i] = __builtin_sqrt(SIGNAL + search->noise * search->noise + 1e-6 - dot(row, row, i));
        model.weights[i] /= spread;
    }
    solve(&model, model.weights, count);
    return &model;
}

static double bound(const Model *model, HvdPoint point)
{
    const HvdSearch *search = model->search;
    double row[HVD_MOST_SAMPLES];
    for (int i = 0; i < search->count; i++)
        row[i] = covariance(search, point, search->points[i]);
    solve(model, row, search->count);
    double variance = SIGNAL - dot(row, row, search->count);
    return dot(row, model->weights, search->count) + UCB_BETA * __builtin_sqrt(variance > 0 ? variance : 0);
}

/* How often the point has been measured, and its mean score. */
static int visits(const HvdSearch *search, HvdPoint point, double *mean)
{
    int count = 0;
    *mean = 0;
    for (int i = 0; i < search->count; i++)
        if (!memcmp(&point, &search->points[i], sizeof point))
            *mean += (search->scores[i] - *mean) / ++count;
    return count;
}

/* The sample with the best mean below `limit`, or -1. */
static int best_below(const HvdSearch *search, double limit, double *best)
{
    int found = -1;
    for (int i = 0; i < search->count; i++) {
        double mean;
        visits(search, search->points[i], &mean);
        if (mean < limit && (found < 0 || mean > *best)) {
            found = i;
            *best = mean;
        }
    }
    return found;
}

void hvd_search_add(HvdSearch *search, HvdPoint point, double score)
{
    double mean;
    search->points[search->count] = point;
    search->scores[search->count++] = score;
    double needed = visits(search, point, &mean) > 1 ? NARROW_WIN : CLEAR_WIN;
    if (search->count == 1 || mean > needed * search->best_score) {
        search->best = search->count - 1;
        search->best_score = mean;
    }
}

/* Of the runners-up, the one that was measured least often. */
static int challenger(const HvdSearch *search)
{
    double limit = __builtin_inf(), mean;
    int chosen = search->best, least = HVD_MOST_SAMPLES;
    for (int place = 0, index; place <= CHALLENGERS && (index = best_below(search, limit, &limit)) >= 0;
         place++) {
        int count = visits(search, search->points[index], &mean);
        if (count < least &&
            memcmp(&search->points[index], &search->points[search->best], sizeof(HvdPoint)) != 0) {
            chosen = index;
            least = count;
        }
    }
    return chosen;
}

static bool advance(const HvdSearch *search, HvdPoint *point)
{
    for (int axis = 0; axis < HVD_AXES; axis++) {
        if (++point->at[axis] < search->sizes[axis])
            return true;
        point->at[axis] = 0;
    }
    return false;
}

HvdPoint hvd_search_next(const HvdSearch *search, HvdPoint hint, int left)
{
    double highest = -__builtin_inf(), mean;
    HvdPoint latest = search->points[search->count - 1];
    if (visits(search, latest, &mean) == 1 && mean > NARROW_WIN * search->best_score)
        return latest;
    if (!visits(search, hint, &mean))
        return hint;
    HvdPoint point = {0}, chosen = search->points[challenger(search)];
    if (4 * left <= search->count + left)
        return chosen;
    const Model *model = fit(search);
    do {
        double value = visits(search, point, &mean) ? highest : bound(model, point);
        if (value > highest) {
            highest = value;
            chosen = point;
        }
    } while (advance(search, &point));
    return chosen;
}
