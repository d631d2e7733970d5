/* What the ranks of a `hvdshim verify` run leave in its folder. recorder.c writes it, and launch/verify/
 * reads it. Both are of one build, so the files hold these structures as they lie in memory. */
#pragma once

#include <stdint.h>

/* From the launcher: the run's folder, and how many steps it wants. A step is one backward pass. */
#define HVD_RECORDING_VARIABLE "_HVDSHIM_RECORDING"
#define HVD_STEPS_VARIABLE "_HVDSHIM_STEPS"

/* Rank 0's tensors, and each rank's HvdRankRecord under this name and its number. */
#define HVD_TENSORS_FILE "tensors"
#define HVD_RANK_FILE "record."

/* Rank 0 writes this to standard output and error at each step. A terminal would not show it. */
#define HVD_STEP_MARK "\033_step\033\\"

enum { HVD_RECORD_NAME_BYTES = 160, HVD_RECORD_SAMPLES = 512, HVD_RECORD_BUCKETS = 64 };

typedef enum { HVD_RECORD_WEIGHT, HVD_RECORD_GRADIENT, HVD_RECORD_BUFFER } HvdRecordKind;

/* From fine to coarse. */
typedef enum { HVD_PRECISION_F64, HVD_PRECISION_F32, HVD_PRECISION_F16, HVD_PRECISION_BF16 } HvdPrecision;

/* One tensor at one step, in a size that does not depend on the tensor's. Infinities and NaNs count as 0.
 *
 * `buckets` is a count sketch: each element is added to one bucket, with a sign that follows from its index.
 * The distance between two sketches estimates that between the whole tensors. */
typedef struct {
    char name[HVD_RECORD_NAME_BYTES];
    int64_t step; /* from 1 */
    int64_t kind, precision;
    int64_t count, not_finite;
    int64_t elapsed; /* the program's own time since the step before */
    double squares;
    double buckets[HVD_RECORD_BUCKETS];
    double samples[HVD_RECORD_SAMPLES]; /* all elements of a small tensor, or else some from all over it */
} HvdTensorRecord;

/* A run goes one step further than is compared, to see the last one's output and update. */
typedef enum { HVD_RUN_GOES_ON, HVD_RUN_HAS_ALL_STEPS, HVD_RUN_IS_FULL } HvdRunState;

typedef struct {
    int64_t state;
    int64_t peak_bytes; /* resident */
    double divided_share;
} HvdRankRecord;
