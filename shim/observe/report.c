#include "shim/observe/report.h"
#include "shim/base/clock.h"
#include "shim/base/log.h"
#include "shim/base/version.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SCHEMA = 1 };

static const char *const reason_names[HVD_PASS_COUNT] = {
    [HVD_PASS_LIBRARY] = "library",
    [HVD_PASS_SETTING] = "setting",
    [HVD_PASS_GPU] = "gpu",
    [HVD_PASS_THREADS] = "thread_level",
    [HVD_PASS_COMMUNICATOR] = "communicator",
    [HVD_PASS_TYPE] = "type",
    [HVD_PASS_OPERATION] = "operation",
    [HVD_PASS_EMPTY] = "empty",
    [HVD_PASS_MEMORY] = "memory",
    [HVD_PASS_HOSTS] = "spans_hosts",
    [HVD_PASS_PEER] = "peer",
    [HVD_PASS_ALONE] = "alone",
    [HVD_PASS_CAPTURE] = "graph_capture",
    [HVD_PASS_REGISTERED] = "registered",
    [HVD_PASS_KERNELS] = "kernels",
};

static uint64_t passed_total(const HvdReport *report)
{
    uint64_t total = 0;
    for (int reason = 0; reason < HVD_PASS_COUNT; reason++)
        total += report->passed[reason];
    return total;
}

static void put_string(FILE *out, const char *name, const char *text)
{
    fprintf(out, "  \"%s\": \"", name);
    for (const unsigned char *c = (const unsigned char *)text; *c; c++)
        fprintf(out, *c < ' ' || *c > '~' || *c == '"' || *c == '\\' ? "\\u%04x" : "%c", *c);
    fputs("\",\n", out);
}

/* Integers only: the program's locale would put a comma in a fraction. */
static void put_number(FILE *out, const char *name, uint64_t number)
{
    fprintf(out, "  \"%s\": %" PRIu64 ",\n", name, number);
}

static bool put_report(const HvdReport *report, FILE *out)
{
    fputs("{\n", out);
    put_number(out, "schema", SCHEMA);
    put_string(out, "version", HVD_VERSION);
    put_string(out, "mode", report->training ? "distribute" : "accelerate");
    put_string(out, "library", report->library);
    put_string(out, "kernel", report->kernel);
    put_number(out, "ranks", (uint64_t)report->ranks);
    put_number(out, "hosts", (uint64_t)report->hosts);
    put_number(out, "routed", report->routed.tensors);
    put_number(out, "routed_bytes", report->routed.bytes);
    put_number(out, "collectives", report->routed.collectives);
    put_number(out, "agreements", report->routed.agreements);
    put_number(out, "cache_hits", report->routed.cache_hits);
    if (report->training) {
        put_number(out, "backward_passes", report->training->passes);
        put_number(out, "divided_passes", report->training->divided_passes);
        put_number(out, "samples", report->training->samples);
        put_number(out, "own_samples", report->training->own_samples);
        put_number(out, "gradients", report->training->gradients);
        put_number(out, "gradients_overlapped", report->training->overlapped);
        put_number(out, "gradients_zero_copy", report->training->zero_copy);
        put_number(out, "gradients_nccl", report->training->by_nccl);
        put_number(out, "gradients_staged", report->training->staged);
    }
    put_number(out, "watched_microseconds", (uint64_t)(report->watched_time / HVD_MICROSECOND));
    put_number(out, "gpu_microseconds", (uint64_t)(report->gpu_time / HVD_MICROSECOND));
    put_number(out, "gpu_timed", report->gpu_timed);
    put_number(out, "passed_through", passed_total(report));
    fputs("  \"passed_through_by_reason\": {", out);
    const char *joint = "";
    for (int reason = 0; reason < HVD_PASS_COUNT; reason++) {
        if (report->passed[reason]) {
            fprintf(out, "%s\"%s\": %" PRIu64, joint, reason_names[reason], (uint64_t)report->passed[reason]);
            joint = ", ";
        }
    }
    fputs("}\n}\n", out);
    bool written = !ferror(out);
    return fclose(out) == 0 && written;
}

static void warn(const char *path)
{
    hvd_log(HVD_WARNING, "cannot write the report to %s: %s", path, strerror(errno));
}

bool hvd_report_prepare(const char *path)
{
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s", path);
    char *last = strrchr(folder, '/');
    if (!last || access(path, W_OK) == 0)
        return true;
    last[1] = '\0';
    for (char *slash = strchr(folder + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (access(folder, F_OK) != 0 && mkdir(folder, 0777) != 0 && errno != EEXIST) {
            warn(path);
            return false;
        }
        *slash = '/';
    }
    bool writable = access(folder, W_OK) == 0;
    if (!writable)
        warn(path);
    return writable;
}

void hvd_report_write(const HvdReport *report, const char *path)
{
    /* Replace a plain file whole, so that nobody reads half of one. /dev/stdout and links are written
     * through. */
    struct stat status;
    char draft[PATH_MAX + 32];
    snprintf(draft, sizeof draft, "%s.%d.tmp", path, (int)getpid());
    FILE *out = lstat(path, &status) != 0 || S_ISREG(status.st_mode) ? fopen(draft, "wxe") : NULL;
    if (out) {
        if (!put_report(report, out) || rename(draft, path) != 0) {
            warn(path);
            unlink(draft);
        }
        return;
    }
    out = fopen(path, "we");
    if (!out || !put_report(report, out))
        warn(path);
}

void hvd_report_log(const HvdReport *report)
{
    if (report->training) {
        hvd_log(HVD_INFO, "divided %" PRIu64 " of %" PRIu64 " backward passes among %d ranks",
                report->training->divided_passes, report->training->passes, report->ranks);
        return;
    }
    char reasons[512] = "";
    for (int reason = 0; reason < HVD_PASS_COUNT; reason++) {
        size_t used = strlen(reasons);
        if (report->passed[reason])
            snprintf(reasons + used, sizeof reasons - used, ", %s: %" PRIu64, reason_names[reason],
                     (uint64_t)report->passed[reason]);
    }
    hvd_log(HVD_INFO,
            "routed %" PRIu64 " allreduces in %" PRIu64 " collectives; passed through %" PRIu64 "%s",
            report->routed.tensors, report->routed.collectives, passed_total(report), reasons);
}
