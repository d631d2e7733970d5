#include "shim/replica/input.h"
#include "shim/base/variable.h"
#include "shim/replica/replica.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define UNSHARED_VARIABLE "_HVDSHIM_UNSHARED_INPUT"

enum { IDENTITY_BYTES = 48 };

static bool identify(struct stat *input, char identity[IDENTITY_BYTES])
{
    return fstat(STDIN_FILENO, input) == 0 &&
           snprintf(identity, IDENTITY_BYTES, "%ju:%ju", (uintmax_t)input->st_dev, (uintmax_t)input->st_ino);
}

/* Slurm copies its input to every rank. An MPI gives the other ranks none, and torchrun and the like let all
 * take turns at one. */
void hvd_input_mark(HvdLauncher launcher)
{
    struct stat input, null;
    char identity[IDENTITY_BYTES];
    if (!launcher.job.rank || hvd_variable(HVD_INPUT_VARIABLE) || !strcmp(launcher.name, "Slurm") ||
        !identify(&input, identity) || stat("/dev/null", &null) != 0)
        return;
    bool is_null = S_ISCHR(input.st_mode) && input.st_rdev == null.st_rdev;
    if (launcher.serves_mpi || !is_null)
        hvd_variable_set(UNSHARED_VARIABLE, "%s", identity);
}

int hvd_input_is_unshared(void)
{
    struct stat input;
    char identity[IDENTITY_BYTES];
    const char *marked = hvd_variable(UNSHARED_VARIABLE);
    return marked && identify(&input, identity) && !strcmp(marked, identity);
}

int hvd_input_refuse(void)
{
    return hvd_replica_refuse(
        "the program reads standard input, and this launcher does not give every rank the "
        "same. Start it with `hvdshim distribute -np N`, or redirect a file to it in a "
        "wrapper script");
}

int hvd_input_check(void)
{
    static bool has_checked;
    if (has_checked || !feof_unlocked(stdin))
        return 0;
    has_checked = true;
    return hvd_input_is_unshared() ? hvd_input_refuse() : 0;
}
