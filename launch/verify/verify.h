/* `hvdshim verify`: runs a program's first steps alone and on ranks, and compares what the two have recorded.
 * docs/verify.md has the rules. */
#pragma once

#include "launch/run/run.h"
#include "shim/distribute/verify/record_format.h"

#include <poll.h>
#include <stdio.h>

enum { HVD_FINDING_BYTES = 1024 };

/* ---- runs.c */

typedef struct {
    char folder[PATH_MAX];
    int ranks;
    int status; /* the exit status, as a shell reports it */
} HvdRun;

/* Call it once, before the runs. They keep their files under `folder`. */
bool hvd_runs_prepare(const char *folder, int steps);

/* Runs the job, or with `is_alone` one process. Returns false if the run could not start or a signal ended
 * it. run->status is then the status to exit with. */
bool hvd_run(HvdJob *job, bool is_alone, HvdRun *run);

/* Opens a file in the run's folder for reading. Returns NULL if it is missing. */
__attribute__((format(printf, 2, 3))) FILE *hvd_run_open(const HvdRun *run, const char *format, ...);

/* Zeros for a rank that has recorded no step. */
HvdRankRecord hvd_run_rank_record(const HvdRun *run, int rank);

/* ---- replay_stdin.c. Gives each run the same standard input. */

bool hvd_replay_prepare(const char *folder);

/* Returns what the next run is to read, or -1. */
int hvd_replay_begin(void);

/* Poll for this event during the run, and call `advance` when it occurs. */
struct pollfd hvd_replay_event(void);
void hvd_replay_advance(void);
void hvd_replay_end(void);

/* ---- compare_tensors.c */

typedef struct {
    int steps;        /* how many were found equal */
    int tensors;      /* how many had gradients */
    bool has_drifted; /* rounding errors have grown too large to judge later steps */
    HvdPrecision precision;
    double largest_error;            /* of a gradient, relative to its size */
    double *drifts;                  /* for steps 1 to steps + 1: the relative distance between the weights */
    char finding[HVD_FINDING_BYTES]; /* the first difference, which is in the step after `steps` */
} HvdComparison;

/* `drifts` must have room for `most_steps` + 2 numbers. False if memory has run out. */
bool hvd_tensors_compare(const HvdRun *reference, const HvdRun *other, int most_steps, HvdComparison *result);

/* The relative error that a gradient may have in this precision, if the weights are the same. */
double hvd_tolerance(HvdPrecision precision);

/* ---- parse_output.c */

typedef struct {
    double value;
    double unit; /* the place value of its last digit; 0 for a whole number */
} HvdNumber;

typedef struct {
    char *text;
    uint64_t wording; /* a digest of the text without its numbers */
    HvdNumber *numbers;
    int count;
    int step;         /* how many steps had been recorded when the line ended */
    bool is_optional; /* whether it appears may depend on the time, the host or the number of threads */
} HvdLine;

typedef struct {
    HvdLine *at;
    size_t count;
} HvdPrinted;

/* Reads what rank 0 printed up to `last_step`, without times, rates and progress bars. It is never freed. */
HvdPrinted hvd_printed_read(const HvdRun *run, int last_step);

/* ---- compare_output.c */

typedef struct {
    int lines; /* how many were found equal */
    int step;
    char finding[HVD_FINDING_BYTES];
} HvdPrintedComparison;

/* `again` is the output of a second run alone, or NULL. Whatever varies there is not held against `other`. */
HvdPrintedComparison hvd_printed_compare(const HvdPrinted *reference, const HvdPrinted *other,
                                         const HvdPrinted *again, const HvdComparison *tensors);

/* ---- speed_and_memory.c */

void hvd_figures_print(const HvdRun *alone, const HvdRun *ranks);
