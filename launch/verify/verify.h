/* `hvdshim verify`: runs a program's first steps alone and on ranks, and compares what the two have recorded.
 * docs/verify.md has the rules. */
#pragma once

#include "launch/run/run.h"
#include "shim/replica/recording.h"

#include <poll.h>
#include <stdio.h>

enum { HVD_FINDING_BYTES = 1024 };

/* ---- runs.c */

typedef struct {
    char folder[PATH_MAX];
    int ranks;
    int status; /* as a shell gives it */
} HvdRun;

/* Once, before the runs. They keep their files under `folder`. */
bool hvd_runs_prepare(const char *folder, int steps);

/* Runs the job, or one process in its place. False if a signal has cut it short, or it could not start; its
 * status is then the one to exit with. */
bool hvd_run(HvdJob *job, bool is_alone, HvdRun *run);

/* A file in the run's folder, to read. NULL if it is not there. */
__attribute__((format(printf, 2, 3))) FILE *hvd_run_open(const HvdRun *run, const char *format, ...);

/* Zeros for a rank that has recorded no step. */
HvdRankRecord hvd_run_rank_record(const HvdRun *run, int rank);

/* ---- replay.c. Gives each run the same standard input. */

bool hvd_replay_prepare(const char *folder);

/* Returns what the next run is to read, or -1. */
int hvd_replay_begin(void);

/* What to wait for during the run, and what to do once that has come. */
struct pollfd hvd_replay_event(void);
void hvd_replay_advance(void);
void hvd_replay_end(void);

/* ---- tensors.c */

typedef struct {
    int steps;        /* found equal */
    int tensors;      /* that had gradients */
    bool has_drifted; /* rounding has grown too large to judge the steps after those */
    HvdPrecision precision;
    double largest_error; /* of a gradient, relative to its size */
    double *drifts;       /* for each step from 1 to steps + 1: how far apart its weights are, relatively */
    char finding[HVD_FINDING_BYTES]; /* the first difference, which is in the step after `steps` */
} HvdComparison;

/* `drifts` must have room for `most_steps` + 2 numbers. False if memory has run out. */
bool hvd_tensors_compare(const HvdRun *reference, const HvdRun *other, int most_steps, HvdComparison *result);

/* The relative error that a gradient may have in this precision, if the weights are the same. */
double hvd_tolerance(HvdPrecision precision);

/* ---- lines.c */

typedef struct {
    double value;
    double unit; /* of its last digit; 0 for a whole number */
} HvdNumber;

typedef struct {
    char *text;
    uint64_t wording; /* a digest of all but its numbers */
    HvdNumber *numbers;
    int count;
    int step;         /* those that were recorded before it ended */
    bool is_optional; /* whether it appears may depend on the time, the host or the number of threads */
} HvdLine;

typedef struct {
    HvdLine *at;
    size_t count;
} HvdPrinted;

/* What rank 0 has printed after up to `last_step` steps, without times, rates and progress bars. It lasts as
 * long as the process. */
HvdPrinted hvd_printed_read(const HvdRun *run, int last_step);

/* ---- printed.c */

typedef struct {
    int lines; /* found equal */
    int step;
    char finding[HVD_FINDING_BYTES];
} HvdPrintedComparison;

/* `again`, unless it is NULL, is from a second run alone. What differs there is not held against `other`. */
HvdPrintedComparison hvd_printed_compare(const HvdPrinted *reference, const HvdPrinted *other,
                                         const HvdPrinted *again, const HvdComparison *tensors);

/* ---- figures.c. Prints the share that was divided, the speed-up and the memory. */

void hvd_figures_print(const HvdRun *alone, const HvdRun *ranks);
