/* Bayesian optimisation on a grid, with a Gaussian process and the upper confidence bound (UCB). */
#pragma once

#include <stdbool.h>

enum { HVD_AXES = 5, HVD_MOST_SAMPLES = 200 };

typedef struct {
    int at[HVD_AXES];
} HvdPoint;

typedef struct {
    int sizes[HVD_AXES];
    bool is_ordered[HVD_AXES]; /* neighbouring values on this axis score alike */
    double noise;              /* of a score, relative to the spread of the scores */
    int count;
    HvdPoint points[HVD_MOST_SAMPLES];
    double scores[HVD_MOST_SAMPLES]; /* above 0, and more is better */
    int best;                        /* a sample's index */
    double best_score;
} HvdSearch;

/* A narrow win counts only once it has been measured twice. */
void hvd_search_add(HvdSearch *search, HvdPoint point, double score);

/* Needs one sample. `hint` is tried early. When few samples are `left`, runners-up are measured again. */
HvdPoint hvd_search_next(const HvdSearch *search, HvdPoint hint, int left);
