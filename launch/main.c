/* The hvdshim command. */
#include "launch/commands.h"
#include "shim/base/variable.h"
#include "shim/base/version.h"

#include <stdio.h>
#include <string.h>

int hvd_usage(FILE *out, int status)
{
    fputs(
        "usage: hvdshim distribute [FLAGS] COMMAND...   train a one-process program on several ranks\n"
        "       hvdshim verify [FLAGS] COMMAND...       compare its first steps on the ranks and alone\n"
        "       hvdshim run [FLAGS] COMMAND...          start the ranks, in the configured mode\n"
        "       hvdshim config [--config FILE]   check the settings; print each one and where it came from\n"
        "       hvdshim config --reference       describe every setting\n"
        "       hvdshim doctor [--config FILE] [COMMAND...]   what is installed, or what would be "
        "intercepted\n"
        "       hvdshim --version\n"
        "\n"
        "  -np N                    the number of ranks; if not given, one for each slot\n"
        "  -H a:4,b:4               hosts and their slots; if not given, Slurm's, LSF's or this host\n"
        "  --hostfile FILE          the same from a file, with lines such as \"a slots=4\"\n"
        "  --config FILE            the job's settings\n"
        "  --steps N                how many backward passes verify compares; 10 if not given\n"
        "  -p PORT, -i KEY          for ssh\n"
        "  --network-interface IF   the network between the hosts\n"
        "  --tag-output             show the output of every rank, behind its number\n"
        "  --output-dir FOLDER      also keep each rank's output in files\n"
        "  --on-failure restart     start again after a failure; with \"continue\", the other ranks train "
        "on\n"
        "  --host-discovery-script FILE, --min-np N, --max-np N   follow hosts that come and go\n"
        "\n"
        "horovodrun's flags work too, and `man hvdshim` lists all. Without -np or hosts, under another "
        "launcher\n"
        "or with TF_CONFIG, the command runs as one rank of that job.\n",
        out);
    return status;
}

static int dispatch(int argc, char **argv)
{
    if (argc < 2)
        return hvd_usage(stderr, HVD_EXIT_USAGE);
    if (!strcmp(argv[1], HVD_RANK_COMMAND))
        return hvd_command_rank(argc - 1, argv + 1);
    if (!strcmp(argv[1], HVD_STEWARD_COMMAND))
        return hvd_command_steward(argc - 1, argv + 1);
    if (!strcmp(argv[1], HVD_PROBE_COMMAND))
        return hvd_command_probe();
    if (hvd_variable(HVD_SHELL_VARIABLE))
        return hvd_command_shell(argc - 1, argv + 1);
    if (!strcmp(argv[1], "run") || !strcmp(argv[1], "distribute"))
        return hvd_command_run(argv + 1);
    if (!strcmp(argv[1], "verify"))
        return hvd_command_verify(argv + 1);
    if (!strcmp(argv[1], "config"))
        return hvd_command_config(argc - 1, argv + 1);
    if (!strcmp(argv[1], "doctor"))
        return hvd_command_doctor(argc - 1, argv + 1);
    if (!strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") || !strcmp(argv[1], "help"))
        return hvd_usage(stdout, 0);
    if (!strcmp(argv[1], "--version")) {
        puts("hvdshim " HVD_VERSION);
        return 0;
    }
    fprintf(stderr, "hvdshim: unknown command \"%s\"\n", argv[1]);
    return hvd_usage(stderr, HVD_EXIT_USAGE);
}

int main(int argc, char **argv)
{
    int status = dispatch(argc, argv);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        perror("hvdshim: cannot write the output");
        return 1;
    }
    return status;
}
