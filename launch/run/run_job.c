/* `hvdshim run` and `hvdshim distribute`: from the flags and the settings to a job. */
#include "launch/commands.h"
#include "launch/elastic/elastic.h"
#include "launch/run/input.h"
#include "launch/run/output.h"
#include "launch/run/run.h"
#include "launch/run/steward.h"
#include "shim/base/digest.h"
#include "shim/base/identity.h"
#include "shim/base/launcher.h"
#include "shim/base/log.h"
#include "shim/base/variable.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The settings travel as variables: the file may be a pipe, or missing on another host. */
bool hvd_job_configure(HvdJob *job, const char *job_file)
{
    HvdConfig *config = &job->config;
    if (hvd_variable("_HVDSHIM_JOURNAL")) {
        hvd_log(HVD_FATAL, "this is a rank of a job already, and cannot start another");
        return false;
    }
    if (!hvd_config_load(config, &(HvdConfigRequest){.job_file = job_file, .complain = hvd_flags_complain}))
        return false;
    hvd_log_configure((HvdLogLevel)config->log_level, config->log_timestamps, -1);
    /* Open MPI puts it into a command for the remote shell. */
    if (hvd_matches(config->launch_interface, "*[!A-Za-z0-9_.,:/-]*")) {
        hvd_log(HVD_FATAL, "interface in [launch] takes names such as \"eth0,ib0\", not \"%.80s\"",
                config->launch_interface);
        return false;
    }
    hvd_config_as_variables(config, hvd_variable_set);
    hvd_variable_set("HVDSHIM_CONFIG", "/dev/null");
    hvd_variable_set("HVDSHIM_JOB_MODE",
                     config->job_mode == HVD_MODE_DISTRIBUTE ? "distribute" : "accelerate");
    hvd_variable_set("HVDSHIM_LAUNCH_PROGRAM", "%s", ""); /* or a preloaded remote shell might match */
    hvd_variable_set("_HVDSHIM_WARNED", "1");
    return true;
}

static bool instruct_stewards(const HvdJob *job)
{
    const HvdConfig *config = &job->config;
    bool has_one_voice = config->launch_tag_output == HVD_TAG_AUTO &&
                         (config->job_mode == HVD_MODE_DISTRIBUTE || job->size == 1);
    bool tags = !has_one_voice && config->launch_tag_output != HVD_TAG_OFF;
    hvd_variable_set(HVD_OUTPUT_STYLE_VARIABLE, "%c%c",
                     has_one_voice ? HVD_STYLE_RANK_0_SPEAKS
                     : tags        ? HVD_STYLE_TAGS
                                   : '-',
                     config->launch_output_timestamps ? HVD_STYLE_TIMES : '-');
    hvd_variable_set(HVD_NOTE_MARK_VARIABLE, "%" PRIx64, hvd_draw());
    hvd_variable_unset(HVD_SUPERVISED_VARIABLE);
    hvd_variable_unset(HVD_INPUT_VARIABLE);
    hvd_variable_unset(HVD_MAILBOX_VARIABLE);
    char path[PATH_MAX] = "";
    if (*config->launch_output_dir &&
        !hvd_identity_expand_path((HvdIdentity){0, 1}, config->launch_output_dir, path, sizeof path)) {
        hvd_log(HVD_FATAL, "output_dir in [launch] is too long");
        return false;
    }
    hvd_variable_set(HVD_OUTPUT_FOLDER_VARIABLE, "%s", path);
    hvd_variable_set(HVD_FOLDER_VARIABLE, "%s", !job->is_local && getcwd(path, sizeof path) ? path : "");
    if (getenv("CUDA_VISIBLE_DEVICES"))
        hvd_variable_set(HVD_DEVICES_VARIABLE, "%s", getenv("CUDA_VISIBLE_DEVICES"));
    if (*config->launch_interface) {
        hvd_variable_set("NCCL_SOCKET_IFNAME", "%s", config->launch_interface);
        hvd_variable_set("GLOO_SOCKET_IFNAME", "%s", config->launch_interface);
    }
    return true;
}

static int run_starter(const HvdJob *job)
{
    static HvdStarter starter;
    bool by_shell = hvd_remote_is_by_shell(job);
    int status = EXIT_FAILURE;
    if ((!by_shell || hvd_remote_prepare(job)) &&
        (job->by_jsrun ? hvd_jsrun_prepare : hvd_mpirun_prepare)(job, &starter) &&
        (!by_shell || hvd_probe_hosts(job))) {
        hvd_words_add(&starter.words, "%s", job->self);
        hvd_words_add(&starter.words, HVD_STEWARD_COMMAND);
        for (char **word = job->command; *word; word++)
            hvd_words_add_wrapped(&starter.words, *word);
        status = hvd_supervise(job, &starter);
    }
    if (*starter.file)
        unlink(starter.file);
    return status;
}

int hvd_job_run(HvdJob *job)
{
    if (!instruct_stewards(job))
        return EXIT_FAILURE;
    bool needs_none = job->is_local && job->config.job_mode == HVD_MODE_DISTRIBUTE &&
                      job->config.engine_shared_memory && job->config.launch_starter == HVD_STARTER_AUTO;
    if (job->config.job_mode == HVD_MODE_DISTRIBUTE && job->size > 1)
        hvd_source_announce(job, !needs_none);
    return needs_none ? hvd_supervise(job, NULL) : run_starter(job);
}

int hvd_job_conclude(int status)
{
    if (status == hvd_exit_code(SIGINT)) { /* only so does a shell leave its loop */
        sigset_t interrupt;
        sigemptyset(&interrupt);
        sigaddset(&interrupt, SIGINT);
        sigprocmask(SIG_UNBLOCK, &interrupt, NULL);
        raise(SIGINT);
    }
    return status;
}

int hvd_command_run(char **argv)
{
    static HvdJob job;
    HvdFlags flags = {0};
    bool distribute = !strcmp(argv[0], "distribute");
    job.command = hvd_flags_read(argv + 1, distribute ? "hvdshim distribute" : "hvdshim run", &flags);
    if (flags.steps) {
        hvd_log(HVD_FATAL, "--steps is a flag of `hvdshim verify`");
        return HVD_EXIT_USAGE;
    }
    if (distribute)
        hvd_variable_set("HVDSHIM_JOB_MODE", "distribute");
    if (!hvd_job_configure(&job, flags.job_file))
        return HVD_EXIT_USAGE;
    bool is_elastic = hvd_config_is_elastic(&job.config);
    if (hvd_placement_is_given(&job.config, flags.places)) {
        if (is_elastic && hvd_launcher_find().job.rank == 0)
            hvd_log(HVD_WARNING, "[elastic] has no effect, because another launcher has started the ranks");
        hvd_exec_preloaded(job.command);
    }
    if (!hvd_placement_list(&job) || !(is_elastic || hvd_placement_fill(&job, (int)job.config.launch_np))) {
        hvd_log(HVD_FATAL, "%s", job.hosts.why);
        return HVD_EXIT_USAGE;
    }
    char library[PATH_MAX];
    if (!hvd_need_library(job.self, library))
        return EXIT_FAILURE;
    signal(SIGCHLD, SIG_DFL);
    if (!is_elastic && *job.config.elastic_resume_args &&
        job.config.elastic_on_failure != HVD_ON_FAILURE_STOP)
        hvd_log(HVD_WARNING,
                "resume_args has no effect, unless on_failure in [elastic] is restart or continue");
    hvd_elastic_forget();
    return hvd_job_conclude(is_elastic ? hvd_elastic_run(&job) : hvd_job_run(&job));
}
