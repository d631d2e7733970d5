/* The variables that a rank's children need in order to stay in the job. If a child is started with an
 * environment of its own, they are added ("lent") to it, and hidden again before its program starts. */
#pragma once

#include "shim/distribute/files/files.h"

/* The value always has the same length, so that a tracer can overwrite it in place. */
#define HVD_STREAM_VARIABLE "_HVDSHIM_STREAM"
#define HVD_STREAM_FORMAT "%02" PRIx64 ":%016" PRIx64
/* The value for a program whose file calls are made by a tracer. The shim must do nothing in that program. */
#define HVD_STREAM_TRACED "traced-------------"
/* Asks the process to start a tracer, and then to become the program at this path. */
#define HVD_TRACE_VARIABLE "_HVDSHIM_TRACE"

HvdStream hvd_child_env_stream(void);
bool hvd_child_env_is_traced(void);

/* Saves the job's variables for lending. Call it once the process has them all. */
void hvd_child_env_keep(void);

/* Whether a program with this LD_PRELOAD, which may be NULL, gets the shim. */
bool hvd_child_env_preloads(const char *libraries);

/* How many entries hvd_child_env_lend may write, the last NULL included. */
size_t hvd_child_env_room(char *const given[]);

typedef struct {
    char stream[64], lent[32], preload[2 * PATH_MAX], trace[PATH_MAX + 32];
} HvdLoan;

/* Builds the child's environment in `out`, without allocating. `traced` is HVD_TRACE_VARIABLE, or NULL. */
void hvd_child_env_lend(char *const given[], HvdStream stream, const char *traced, HvdLoan *loan,
                        char *out[]);
