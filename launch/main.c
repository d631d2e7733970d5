/* The hvdshim command. */
#include "launch/commands.h"
#include "shim/base/version.h"

#include <stdio.h>
#include <string.h>

int hvd_usage(FILE *out, int status)
{
    fputs(
        "usage: hvdshim config [--config FILE]   check the settings; print each one and where it came from\n"
        "       hvdshim config --reference       describe every setting\n"
        "       hvdshim --version\n"
        "\n"
        "To run a program: mpirun -np 2 -x LD_PRELOAD=/path/to/libhvdshim.so ./train\n",
        out);
    return status;
}

static int dispatch(int argc, char **argv)
{
    if (argc < 2)
        return hvd_usage(stderr, HVD_EXIT_USAGE);
    if (!strcmp(argv[1], "config"))
        return hvd_command_config(argc - 1, argv + 1);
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
