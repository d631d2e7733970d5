/* What the shim did in this process. docs/report.md describes the file. */
#pragma once

#include "shim/engine/engine.h"

#include <stdatomic.h>

/* Why a call went to the real library. */
typedef enum {
    HVD_PASS_LIBRARY,
    HVD_PASS_SETTING,
    HVD_PASS_GPU,
    HVD_PASS_THREADS,
    HVD_PASS_COMMUNICATOR,
    HVD_PASS_TYPE,
    HVD_PASS_OPERATION,
    HVD_PASS_EMPTY,
    HVD_PASS_MEMORY,
    HVD_PASS_COUNT
} HvdPassReason;

typedef struct {
    int ranks, hosts; /* 0 hosts: not known */
    const char *library, *kernel;
    HvdTotals routed;
    _Atomic uint64_t passed[HVD_PASS_COUNT];
    _Atomic int64_t watched_time;
} HvdReport;

/* Makes the file's folders. If it cannot be written, warns now rather than after the training, and returns
 * false. */
bool hvd_report_prepare(const char *path);

void hvd_report_write(const HvdReport *report, const char *path);

/* One line at level info. */
void hvd_report_log(const HvdReport *report);
