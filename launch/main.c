/* The hvdshim command. */
#include "launch/commands.h"
#include "shim/base/version.h"

#include <stdio.h>
#include <string.h>

int hvd_usage(FILE *out, int status)
{
    fputs(
        "usage: hvdshim distribute [-np N] [--config FILE] COMMAND...   train a one-process program on N "
        "ranks\n"
        "       hvdshim run [-np N] [--config FILE] COMMAND...          start N ranks, in the configured "
        "mode\n"
        "       hvdshim config [--config FILE]   check the settings; print each one and where it came from\n"
        "       hvdshim config --reference       describe every setting\n"
        "       hvdshim doctor [--config FILE] [COMMAND...]   what is installed, or what would be "
        "intercepted\n"
        "       hvdshim --version\n"
        "\n"
        "On several hosts: mpirun -H a:4,b:4 -x LD_PRELOAD=/path/to/libhvdshim.so ./train\n"
        "With TF_CONFIG and no -np, `distribute` runs one worker of that job.\n",
        out);
    return status;
}

static int dispatch(int argc, char **argv)
{
    if (argc < 2)
        return hvd_usage(stderr, HVD_EXIT_USAGE);
    if (!strcmp(argv[1], "run") || !strcmp(argv[1], "distribute"))
        return hvd_command_run(argc - 1, argv + 1);
    if (!strcmp(argv[1], HVD_RANK_COMMAND))
        return hvd_command_rank(argc - 1, argv + 1);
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
