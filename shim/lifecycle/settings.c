/* Loads the session's settings, and keeps their warnings and errors for a rank to print. */
#include "shim/base/log.h"
#include "shim/base/symbol.h"
#include "shim/lifecycle/session.h"
#include "shim/lifecycle/startup.h"

#include <stdio.h>
#include <unistd.h>

enum { MOST_COMPLAINTS = 8 };

static struct {
    bool is_error;
    char text[2 * HVD_ORIGIN_MAX];
} complaints[MOST_COMPLAINTS];
static int complaint_count;

static void keep_complaint(void *context, bool is_error, const char *message)
{
    (void)context;
    if (complaint_count < MOST_COMPLAINTS)
        complaint_count++;
    else if (!is_error || complaints[MOST_COMPLAINTS - 1].is_error)
        return;
    complaints[complaint_count - 1].is_error = is_error;
    snprintf(complaints[complaint_count - 1].text, sizeof complaints[0].text, "%s", message);
}

static void configure_log(int rank)
{
    hvd_log_configure((HvdLogLevel)hvd_session.config.log_level, hvd_session.config.log_timestamps, rank);
}

static bool load(bool spare_pipes)
{
    complaint_count = 0;
    bool valid = hvd_config_load(&hvd_session_state.config,
                                 &(HvdConfigRequest){.complain = keep_complaint,
                                                     .spare_pipes = spare_pipes,
                                                     .has_horovod = hvd_library_loaded("mpi_lib")});
    configure_log(-1);
    return valid;
}

bool hvd_session_peek(void)
{
    return load(true);
}

bool hvd_session_load(const char *library)
{
    if (!hvd_session.report.library)
        hvd_session_state.report.library = library;
    bool valid = load(false);
    /* Now, while the framework has no threads that could be reading the environment. */
    hvd_identity_publish(hvd_launcher_find().job);
    return valid;
}

void hvd_session_complain(int rank, bool fatal)
{
    /* Rank 0 speaks for the job, so only the others are named. */
    configure_log(rank ? rank : -1);
    for (int i = 0; i < complaint_count; i++)
        hvd_log(fatal && complaints[i].is_error ? HVD_FATAL : HVD_WARNING, "%s", complaints[i].text);
}

uint32_t hvd_session_complaints_hash(void)
{
    uint32_t hash = 0;
    for (int i = 0; i < complaint_count; i++)
        for (const char *c = complaints[i].text; *c; c++)
            hash = (hash * 31 + (unsigned char)*c) | 1U << 31;
    return hash;
}

void hvd_session_check_settings(bool valid, int rank, bool warn)
{
    if (!valid || warn)
        hvd_session_complain(rank, true);
    if (!valid)
        _exit(HVD_EXIT_BAD_SETTINGS);
}
