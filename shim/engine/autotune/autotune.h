/* Autotuning. Rank 0 times its own steps and chooses the parameters. Their id travels in the header of every
 * collective, and each pipeline applies them when that collective has ended, which is the same point on all
 * ranks. */
#pragma once

#include "shim/engine/autotune/bayes_opt.h"
#include "shim/engine/engine.h"

typedef enum {
    HVD_BY_THRESHOLD,
    HVD_BY_CYCLE_TIME,
    HVD_BY_ALGORITHM,
    HVD_BY_HIERARCHY,
    HVD_BY_CACHE
} HvdAxis;

/* The configuration key of each axis. */
extern const int hvd_tuned_keys[HVD_AXES];

typedef struct {
    int64_t values[HVD_AXES];
} HvdSetting;

typedef struct {
    enum { HVD_SAMPLE_WARMUP, HVD_SAMPLE_SEARCH, HVD_SAMPLE_LAST, HVD_SAMPLE_NEEDLESS } kind;
    int number;
    HvdSetting setting, best;
    double rate;              /* bytes per second */
    double score, best_score; /* relative to the starting parameters */
    unsigned axes;            /* a bit for each axis that is tuned */
} HvdSample;

/* On the job's rank 0, before any call. `tell` is called from the program's thread after each sample. */
void hvd_engine_tune(HvdEngine *engine, void (*tell)(const HvdSample *sample));

/* For a caller that knows where a training step ends. Otherwise the engine looks for a call that recurs. */
void hvd_engine_step(HvdEngine *engine);
