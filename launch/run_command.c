/* `hvdshim run` and `hvdshim distribute`. They check the settings and start this program again, preloaded.
 * The library then starts the ranks, as it does for any program that [launch] names. */
#include "config/config.h"
#include "launch/commands.h"
#include "shim/base/variable.h"

#include <errno.h>
#include <getopt.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127 };

const char *hvd_find_library(char self[PATH_MAX], char library[HVD_LIBRARY_PATH_MAX])
{
    bool knows_itself = realpath("/proc/self/exe", self);
    snprintf(library, HVD_LIBRARY_PATH_MAX, "%.*slibhvdshim.so",
             knows_itself ? (int)(basename(self) - self) : 0, self);
    if (!knows_itself)
        return "the command cannot find its own file in /proc";
    if (strpbrk(library, " :"))
        return "LD_PRELOAD cannot hold a path with a space or a colon";
    return access(library, R_OK) != 0 ? strerror(errno) : NULL;
}

static bool preload(char self[PATH_MAX])
{
    char library[HVD_LIBRARY_PATH_MAX];
    const char *problem = hvd_find_library(self, library);
    if (problem) {
        fprintf(stderr, "hvdshim: cannot use %s: %s\n", library, problem);
        return false;
    }
    const char *others = hvd_variable("LD_PRELOAD");
    if (!others || !strstr(others, "libhvdshim"))
        hvd_variable_set("LD_PRELOAD", "%s%s%s", others ? others : "", others ? ":" : "", library);
    return true;
}

/* The settings travel as variables, because the file may be a pipe, and a wrapper may change its folder. */
static bool pass_settings(const char *command, const char *job_file)
{
    static HvdConfig config;
    if (!hvd_config_load(&config, &(HvdConfigRequest){.job_file = job_file, .complain = hvd_print_complaint}))
        return false;
    if (!config.launch_np && !(config.job_mode == HVD_MODE_DISTRIBUTE && hvd_variable("TF_CONFIG"))) {
        fprintf(stderr, "%s: how many ranks? Give -np N, or set np in [launch]\n", command);
        return false;
    }
    if (job_file || hvd_variable("HVDSHIM_CONFIG")) {
        struct stat status;
        char path[PATH_MAX];
        bool lasting = realpath(job_file ? job_file : hvd_variable("HVDSHIM_CONFIG"), path) &&
                       stat(path, &status) == 0 && S_ISREG(status.st_mode);
        hvd_variable_set("HVDSHIM_CONFIG", "%s", lasting ? path : "/dev/null");
    }
    hvd_config_as_variables(&config, hvd_variable_set);
    hvd_variable_set("_HVDSHIM_WARNED", "1");
    return true;
}

int hvd_command_run(int argc, char **argv)
{
    static const struct option options[] = {{"np", required_argument, NULL, 'n'},
                                            {"num-proc", required_argument, NULL, 'n'},
                                            {"config", required_argument, NULL, 'c'},
                                            {"hosts", required_argument, NULL, 'H'},
                                            {"hostfile", required_argument, NULL, 'H'},
                                            {"help", no_argument, NULL, 'h'},
                                            {NULL, 0, NULL, 0}};
    const char *job_file = NULL;
    bool distribute = !strcmp(argv[0], "distribute");
    argv[0] = distribute ? "hvdshim distribute" : "hvdshim run"; /* getopt starts its messages with this */
    for (int option; (option = getopt_long_only(argc, argv, "+n:H:h", options, NULL)) != -1;) {
        if (option == 'c') {
            job_file = optarg;
        } else if (option == 'n') {
            hvd_variable_set("HVDSHIM_LAUNCH_NP", "%s", optarg);
            if (hvd_variable_number("HVDSHIM_LAUNCH_NP") < 1) {
                fprintf(stderr, "%s: -np takes a number of ranks, not \"%s\"\n", argv[0], optarg);
                return HVD_EXIT_USAGE;
            }
        } else if (option == 'H') {
            fprintf(stderr, "%s: starts ranks on this host only; for several, use mpirun -x LD_PRELOAD=...\n",
                    argv[0]);
            return HVD_EXIT_USAGE;
        } else {
            return option == 'h' ? hvd_usage(stdout, 0) : hvd_usage(stderr, HVD_EXIT_USAGE);
        }
    }
    if (optind == argc) {
        fprintf(stderr, "%s: no command to run\n", argv[0]);
        return hvd_usage(stderr, HVD_EXIT_USAGE);
    }
    if (distribute)
        hvd_variable_set("HVDSHIM_JOB_MODE", "distribute");
    static char self[PATH_MAX];
    if (!pass_settings(argv[0], job_file))
        return HVD_EXIT_USAGE;
    if (!preload(self))
        return EXIT_FAILURE;
    hvd_variable_set("_HVDSHIM_START", "1");
    char **again = argv + optind - 2; /* the two words before the command are ours */
    again[0] = self;
    again[1] = HVD_RANK_COMMAND;
    execv(self, again);
    perror("hvdshim: cannot start itself again");
    return EXIT_FAILURE;
}

int hvd_command_rank(int argc, char **argv)
{
    if (argc < 2 || hvd_variable("_HVDSHIM_START")) {
        fputs("hvdshim: libhvdshim.so did not load, so no ranks were started\n", stderr);
        return EXIT_FAILURE;
    }
    execvp(argv[1], argv + 1);
    int error = errno;
    if (hvd_variable_number("HVDSHIM_RANK") <= 0)
        fprintf(stderr, "hvdshim: cannot run %s: %s\n", argv[1], strerror(error));
    return error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}
