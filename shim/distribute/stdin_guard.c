#include "shim/distribute/stdin_guard.h"
#include "shim/base/env.h"
#include "shim/distribute/distribute.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define UNSHARED_VARIABLE "_HVDSHIM_UNSHARED_INPUT"

enum { IDENTITY_BYTES = 48 };

static bool identify(struct stat *input, char identity[IDENTITY_BYTES])
{
    return fstat(STDIN_FILENO, input) == 0 &&
           snprintf(identity, IDENTITY_BYTES, "%ju:%ju", (uintmax_t)input->st_dev, (uintmax_t)input->st_ino);
}

/* Makes standard input an empty file. Its access time shows whether any process of the rank has read it. */
static void plant_empty_file(void)
{
    int file = memfd_create("hvdshim-input", MFD_CLOEXEC);
    if (file < 0)
        return;
    if (futimens(file, (struct timespec[2]){0}) == 0)
        dup2(file, STDIN_FILENO);
    close(file);
}

/* Slurm copies standard input to every rank. An MPI launcher gives it to rank 0 only, and torchrun and the
 * like let all ranks compete for one stream. */
void hvd_input_mark(HvdLauncher launcher)
{
    struct stat input, null;
    char identity[IDENTITY_BYTES];
    if (!launcher.job.rank || hvd_env(HVD_INPUT_VARIABLE) || !strcmp(launcher.name, "Slurm") ||
        fstat(STDIN_FILENO, &input) != 0 || stat("/dev/null", &null) != 0)
        return;
    bool is_null = S_ISCHR(input.st_mode) && input.st_rdev == null.st_rdev;
    if (!launcher.serves_mpi && is_null)
        return;
    plant_empty_file();
    if (identify(&input, identity))
        hvd_env_set(UNSHARED_VARIABLE, "%s", identity);
}

int hvd_input_is_unshared(void)
{
    struct stat input;
    char identity[IDENTITY_BYTES];
    const char *marked = hvd_env(UNSHARED_VARIABLE);
    return marked && identify(&input, identity) && !strcmp(marked, identity);
}

int hvd_input_refuse(void)
{
    return hvd_distribute_refuse(
        "the program reads standard input, and this launcher does not give every rank the "
        "same. Start it with `hvdshim distribute -np N`, or redirect a file to it in a "
        "wrapper script: /dev/null, if it needs no input");
}

int hvd_input_check(void)
{
    static enum { UNKNOWN, SHARED, UNSHARED } kind;
    if (!kind)
        kind = hvd_env(UNSHARED_VARIABLE) ? UNSHARED : SHARED;
    struct stat input;
    bool was_read = kind == UNSHARED && fstat(STDIN_FILENO, &input) == 0 &&
                    (feof_unlocked(stdin) || (S_ISREG(input.st_mode) && input.st_atime));
    if (!was_read)
        return 0;
    kind = SHARED; /* report it only once */
    return hvd_input_is_unshared() ? hvd_input_refuse() : 0;
}
