#include "shim/lifecycle/startup.h"
#include "shim/base/log.h"
#include "shim/base/variable.h"
#include "shim/lifecycle/session.h"

#include <errno.h>
#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

static bool named(const char *path, const char *pattern)
{
    return path && fnmatch(pattern, basename(path), 0) == 0;
}

static bool among(const char *path, const char *const *patterns)
{
    while (*patterns && !named(path, *patterns))
        patterns++;
    return *patterns;
}

/* The script or module that an interpreter is about to run, or NULL. */
static const char *script_of(char **argv)
{
    static const char *const shells[] = {"sh", "bash", "dash", "zsh", NULL};
    bool python = named(argv[0], "python*");
    if (!python && !among(argv[0], shells))
        return NULL;
    for (char **word = argv + 1; *word; word++) {
        if (**word != '-')
            return *word;
        const char *flag = (*word)[1] == '-' ? NULL : strpbrk(*word, python ? "cmWX" : "coO");
        if (flag && *flag == 'c')
            return NULL;
        if (flag && *flag == 'm')
            return flag[1] ? flag + 1 : word[1];
        if (flag && !flag[1] && !*++word)
            return NULL;
    }
    return NULL;
}

static bool starts_trainers(char **argv)
{
    static const char *const scripts[] = {"torchrun",  "torch.distributed.run", "torch.distributed.launch",
                                          "deepspeed", "deepspeed.launcher.*",  "horovodrun",
                                          NULL};
    return among(script_of(argv), scripts);
}

/* These pass the variables of a launcher further out along, without being its rank. */
static bool is_launcher(char **argv)
{
    static const char *const programs[] = {"mpirun*", "mpiexec*", "orte*", "prte*",   "hydra_*",
                                           "srun",    "jsrun",    "jsm*",  "hvdshim", NULL};
    static const char *const scripts[] = {"accelerate", "ds", "determined.*", NULL};
    return among(argv[0], programs) || among(script_of(argv), scripts) || starts_trainers(argv);
}

/* What torchrun runs besides its ranks has only the outer launcher's variables, and is no rank either. */
static bool is_outranked(const char *launcher, char **argv)
{
    /* Unless those are of the kind that it will set itself. */
    if (launcher && starts_trainers(argv) && !hvd_variable("RANK") && !hvd_variable("HOROVOD_RANK"))
        hvd_variable_set("_HVDSHIM_OUTER", "%s", launcher);
    const char *outer = hvd_variable("_HVDSHIM_OUTER");
    return launcher && outer && !strcmp(outer, launcher);
}

static bool is_named_program(const HvdConfig *config, char **argv)
{
    const char *pattern = basename(config->launch_program);
    return *pattern && !is_launcher(argv) && (named(argv[0], pattern) || named(script_of(argv), pattern));
}

static void check_settings(bool valid, int rank, bool warn)
{
    if (!valid || warn)
        hvd_session_complain(rank, true);
    if (!valid)
        _exit(HVD_EXIT_BAD_SETTINGS);
}

__attribute__((constructor(HVD_STARTUP_PRIORITY))) static void start_up(int argc, char **argv)
{
    const HvdConfig *config = &hvd_session.config;
    int error = errno;
    bool commanded = hvd_variable("_HVDSHIM_START");
    if (commanded)
        hvd_variable_unset("_HVDSHIM_START");
    if (argc < 1 || hvd_seat_inherit()) {
        if (argc && starts_trainers(argv)) {
            hvd_log(HVD_FATAL,
                    "%s would start ranks inside a rank. Use one launcher, or preload the shim only from the "
                    "line that starts the inner one",
                    basename(script_of(argv)));
            _exit(HVD_EXIT_BAD_SETTINGS);
        }
        errno = error;
        return;
    }
    bool valid = hvd_session_peek();
    HvdLauncher launcher = hvd_launcher_find();
    HvdIdentity job = launcher.job;
    bool tended = hvd_variable(HVD_STEWARD_VARIABLE);
    if (job.size == 1 && !tended && is_named_program(config, argv)) {
        if (valid && hvd_config_names_ranks(config))
            hvd_spawn_ranks(argv);
        check_settings(valid, 0, true);
    }
    bool distributes = config->job_mode == HVD_MODE_DISTRIBUTE &&
                       (commanded || (!is_outranked(launcher.name, argv) && !is_launcher(argv)));
    uint64_t key = 0;
    if (distributes && (job.size > 1 || tended)) {
        check_settings(valid, job.rank, job.rank == 0 && !commanded);
        hvd_seat_take(config, launcher);
    } else if (distributes && hvd_tf_config_find(commanded && !launcher.name, &job, &key)) {
        check_settings(valid, job.rank, job.rank == 0 && !commanded);
        hvd_seat_take_anew(config, job, key);
    }
    errno = error;
}
