/* `hvdshim doctor`: a command is reduced to its program, that to what it uses, and that to verdicts. */
#pragma once

#include "config/config.h"
#include "launch/commands.h"

#include <link.h>

/* doctor_print.c */

typedef enum {
    HVD_ROUTED,
    HVD_WATCHED,
    HVD_DISTRIBUTED,
    HVD_PASSED,
    HVD_UNSEEN,
    HVD_UNUSED,
    HVD_UNKNOWN,
    HVD_REFUSED,
} HvdVerdict;

__attribute__((format(printf, 3, 4))) void hvd_row(const char *label, const char *state, const char *format,
                                                   ...);
/* Rows that count towards the conclusion. A problem keeps the command from being served, and returns false.
 */
__attribute__((format(printf, 3, 4))) void hvd_verdict(const char *label, HvdVerdict verdict,
                                                       const char *format, ...);
__attribute__((format(printf, 2, 3))) bool hvd_problem(const char *label, const char *format, ...);
/* Prints the last row, and returns the exit status. */
int hvd_conclude(void);

/* doctor_child.c */

typedef struct {
    char lines[1 << 16]; /* what the child printed, with a zero after each line */
    size_t size;
    char failure[256]; /* empty if it ended with status 0 */
} HvdAnswer;

/* Both run in a child with a time limit, and return whether that ended well. */
bool hvd_ask(HvdAnswer *answer, void (*probe)(const void *), const void *argument);
bool hvd_ask_program(HvdAnswer *answer, const char *const *argv);
/* The rest of the line that begins with `key` and a space, or NULL. */
const char *hvd_fact(const HvdAnswer *answer, const char *key);

/* doctor_elf.c */

typedef struct {
    const char *bytes;
    size_t size;
    bool is_foreign;    /* for another processor; then nothing below is set */
    const char *loader; /* NULL for a static program, and for most libraries */
    const ElfW(Shdr) * sections;
    size_t section_count;
} HvdElf;

/* Returns what is wrong with the file, or NULL; only then must it be closed. */
const char *hvd_elf_open(HvdElf *elf, const char *path);
void hvd_elf_close(HvdElf *elf);
/* Both take an fnmatch pattern. */
bool hvd_elf_imports(const HvdElf *elf, const char *pattern);
bool hvd_elf_defines(const HvdElf *elf, const char *pattern);
bool hvd_elf_holds(const HvdElf *elf, const char *text);

/* doctor_libraries.c */

typedef struct {
    bool found, usable; /* a usable MPI is one that is routed */
    char path[PATH_MAX], version[64];
    char remark[512]; /* why a library without a version has none, or the driver's GPUs */
} HvdLibrary;

/* Each loads the library of that name or path, in a child. */
void hvd_probe_mpi(HvdLibrary *library, const char *name);
void hvd_probe_nccl(HvdLibrary *library, const char *name);
void hvd_probe_cuda(HvdLibrary *library);
void hvd_probe_any(HvdLibrary *library, const char *name);
bool hvd_shim_has_kernels(void);

/* doctor_words.c */

typedef struct {
    char **words; /* from the program on; for Python, from its script */
    char path[PATH_MAX];
    char python[PATH_MAX]; /* empty unless it is a Python program */
    char python_flags[8];  /* those that change where it finds modules */
    const char *form;      /* of words[0], for Python: "file", "module" or "code" */
    char through[256];     /* the launchers and wrappers */
    char job_file[PATH_MAX];
    const char *preload;    /* LD_PRELOAD, as the program would have it */
    const char *dropped_by; /* the word that takes the shim out of it */
    bool by_hvdshim, by_mpirun, by_torchrun, has_ranks, spans_hosts, has_more_programs;
    bool is_placed; /* hvdshim needs no -np: it has hosts, or a launcher before it */
} HvdCommand;

/* Takes on the variables and the folder that the launchers would give the program. False after a problem. */
bool hvd_look_through(HvdCommand *command, char **words);
void hvd_take_job_file(HvdCommand *command, const char *path);

/* doctor_options.c */

/* If the first word is a launcher or wrapper, heeds its options and returns the words after them. */
char **hvd_skip_launcher(HvdCommand *command, char **words);
char **hvd_skip_torchrun(HvdCommand *command, char **words);
char **hvd_skip_python(HvdCommand *command, char **words);

/* doctor_binary.c and doctor_python.c */

/* In rising order: of several, the program counts as using the last. */
typedef enum { HVD_NOT_LINKED, HVD_LINKED_STATICALLY, HVD_LINKED_DYNAMICALLY } HvdLinking;

typedef struct {
    HvdLinking mpi, nccl, libtorch;
    HvdLibrary libmpi;
    bool mpi_from_fortran, mpi_reduces, gloo;
    /* Only for Python */
    const HvdAnswer *script;
} HvdUses;

/* Both return false after a problem. */
bool hvd_examine_binary(HvdUses *uses, const char *path);
bool hvd_examine_python(HvdUses *uses, const HvdCommand *command);
/* The MPI that a program or library is linked to. */
void hvd_find_linked_mpi(HvdLibrary *library, const char *path);
/* What is installed, and with command->form what its script does. doctor_probe.py has the facts' names. */
bool hvd_ask_python(HvdAnswer *answer, const HvdCommand *command);

/* doctor_machine.c and doctor_verdicts.c */

void hvd_list_machine(void);
/* `seated`: the program would run as a rank of `distribute`. */
void hvd_judge(const HvdUses *uses, const HvdCommand *command, const HvdConfig *config, bool seated);
