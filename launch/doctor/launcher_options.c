/* The options of launchers, wrappers and Python: where they end, and what they change for the program. */
#include "launch/doctor.h"
#include "launch/run/run.h"
#include "shim/base/variable.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    const char *names;
    const char *bare, *valued, *paired; /* options with no, one and two values, without their dashes */
    int operands;                       /* words between the options and the command */
    bool starts_ranks;
    void (*heed)(HvdCommand *command, const char *option, const char *value, const char *second);
} Launcher;

static void set_variable(HvdCommand *command, const char *name, const char *value)
{
    if (!strcmp(name, "LD_PRELOAD")) {
        command->preload = value;
        command->dropped_by = value && strstr(value, "libhvdshim") ? NULL : "LD_PRELOAD";
    } else if (value) {
        hvd_variable_set(name, "%s", value);
    } else {
        hvd_variable_unset(name);
    }
}

static void assign(HvdCommand *command, const char *assignment)
{
    char name[256];
    size_t length = strcspn(assignment, "=");
    snprintf(name, sizeof name, "%.*s", (int)length, assignment);
    if (assignment[length])
        set_variable(command, name, assignment + length + 1);
}

static void enter(const char *folder)
{
    if (chdir(folder) != 0)
        hvd_problem("Folder", "cannot enter %s", folder);
}

static void heed_mpirun(HvdCommand *command, const char *option, const char *value, const char *second)
{
    if (!strcmp(option, "x"))
        assign(command, value);
    else if (hvd_matches(option, "env genv"))
        set_variable(command, value, second);
    else if (hvd_matches(option, "wd wdir"))
        enter(value);
    else if (hvd_matches(option, "n np c") && !strcmp(value, "1"))
        command->has_ranks = false;
}

static void heed_srun(HvdCommand *command, const char *option, const char *value, const char *second)
{
    (void)second;
    if (hvd_matches(option, "D chdir"))
        enter(value);
    else if (hvd_matches(option, "N nodes"))
        command->spans_hosts |= strtol(value, NULL, 10) > 1;
    else if (hvd_matches(option, "n ntasks") && !strcmp(value, "1"))
        command->has_ranks = false;
    if (strcmp(option, "export") != 0)
        return;
    if (!hvd_matches(value, "ALL ALL,* *,ALL *LD_PRELOAD*"))
        command->dropped_by = "srun --export";
    static char list[4 * PATH_MAX];
    snprintf(list, sizeof list, "%s", value);
    for (char *rest = list; rest;)
        assign(command, strsep(&rest, ","));
}

static void heed_env(HvdCommand *command, const char *option, const char *value, const char *second)
{
    (void)second;
    if (hvd_matches(option, "u unset")) {
        set_variable(command, value, NULL);
    } else if (hvd_matches(option, "C chdir")) {
        enter(value);
    } else if (!*option || hvd_matches(option, "i ignore-environment")) {
        clearenv();
        command->dropped_by = "env -i";
    }
}

static void heed_hvdshim(HvdCommand *command, const char *option, const char *value, const char *second)
{
    (void)second;
    if (hvd_matches(option, "n np num-proc"))
        hvd_variable_set("HVDSHIM_LAUNCH_NP", "%s", value);
    else if (hvd_matches(option, "H hosts hostfile host-discovery-script"))
        command->is_placed = true;
    else if (!strcmp(option, "config"))
        hvd_take_job_file(command, value);
}

static void heed_torchrun(HvdCommand *command, const char *option, const char *value, const char *second)
{
    (void)second;
    if (hvd_matches(option, "m module"))
        command->form = "module";
    else if (hvd_matches(option, "no[-_]python"))
        command->form = NULL;
    else if (!strcmp(option, "nnodes"))
        command->spans_hosts |= strtol(value, NULL, 10) > 1;
}

static const Launcher hvdshim = {"", "", "", "", .heed = heed_hvdshim};
static const Launcher torchrun = {
    "", "m module standalone no[-_]python run[-_]path use[-_]env virtual[-_]local[-_]rank", "*", "",
    .heed = heed_torchrun};
static const Launcher launchers[] = {
    {"mpirun mpirun.* mpiexec mpiexec.* orterun prterun", "*oversubscribe allow-run-as-root *-output [qvl]",
     "[ncNHxf] np ppn host hosts *file wd wdir path prefix *-by bind-to output-filename launcher rsh",
     "*mca env genv", .starts_ranks = true, .heed = heed_mpirun},
    {"srun", "[lOuvQK] label pty exclusive overlap unbuffered",
     "[nNcpJoeiAtwxDGCq] ntasks nodes job-name partition account output error chdir export mpi *prolog "
     "*epilog",
     "", .starts_ranks = true, .heed = heed_srun},
    {"horovodrun", "gloo mpi verbose autotune", "np num-proc [Hp] hosts *file *-script *-filename", "",
     .starts_ranks = true},
    {"env", "[iv0] ignore-environment", "[uC] unset chdir", "", .heed = heed_env},
    {"nohup time nice stdbuf numactl setsid", "", "[nof]", "", .operands = 0},
    {"timeout taskset", "[acv] cpu-list foreground preserve-status verbose", "[sk] signal kill-after", "",
     .operands = 1},
};

/* No list of options is complete. The word after an unknown one is its value, unless it is a program. */
static int count_values(const Launcher *launcher, const char *option, char **after)
{
    char path[PATH_MAX];
    if (launcher == &hvdshim)
        return hvd_flags_count_values(option);
    if (!*option || hvd_matches(option, launcher->bare))
        return 0;
    if (hvd_matches(option, launcher->paired))
        return 2;
    return hvd_matches(option, launcher->valued) ||
           (after[0] && after[1] && !hvd_matches(after[0], "-* ./*") && !hvd_find_program(after[0], path));
}

static char **skip_options(const Launcher *launcher, HvdCommand *command, char **words)
{
    while (*words && **words == '-') {
        const char *word = *words++, *values[2] = {"", ""};
        if (!strcmp(word, "--"))
            break;
        char option[64];
        word += strspn(word, "-");
        size_t length = strcspn(word, "=0123456789"); /* --nodes=2 and -N2 */
        snprintf(option, sizeof option, "%.*s", (int)length, word);
        int count = word[length] ? 0 : count_values(launcher, option, words);
        if (word[length])
            values[0] = word + length + (word[length] == '=');
        for (int i = 0; i < count && *words; i++)
            values[i] = *words++;
        if (launcher->heed)
            launcher->heed(command, option, values[0], values[1]);
    }
    for (int i = 0; i < launcher->operands && *words; i++)
        words++;
    return words;
}

char **hvd_skip_launcher(HvdCommand *command, char **words)
{
    const char *name = basename(words[0]);
    if (!strcmp(name, "hvdshim") && words[1] && hvd_matches(words[1], "run distribute")) {
        if (!strcmp(words[1], "distribute"))
            hvd_variable_set("HVDSHIM_JOB_MODE", "distribute");
        command->is_placed = command->has_ranks || command->by_torchrun;
        command->by_hvdshim = command->has_ranks = true;
        command->dropped_by = NULL;
        return skip_options(&hvdshim, command, words + 2);
    }
    for (const Launcher *it = launchers; it < launchers + sizeof launchers / sizeof *launchers; it++) {
        if (!hvd_matches(name, it->names))
            continue;
        command->has_ranks |= it->starts_ranks;
        command->by_mpirun |= it->heed == heed_mpirun;
        words = skip_options(it, command, words + 1);
        while (it->heed == heed_env && *words && strchr(*words, '='))
            assign(command, *words++);
        for (char **word = words; it->heed == heed_mpirun && *word; word++)
            command->has_more_programs |= !strcmp(*word, ":");
        command->has_ranks |= command->has_more_programs;
        return words;
    }
    return NULL;
}

char **hvd_skip_torchrun(HvdCommand *command, char **words)
{
    command->by_torchrun = true;
    command->form = "file";
    return skip_options(&torchrun, command, words + 1);
}

char **hvd_skip_python(HvdCommand *command, char **words)
{
    command->form = "file";
    for (words++; *words && **words == '-' && words[0][1]; words++) {
        char *flag = *words + 1;
        for (; *flag && !strchr("-cmWX", *flag); flag++)
            if (strchr("EIsS", *flag) && !strchr(command->python_flags, *flag))
                command->python_flags[strlen(command->python_flags)] = *flag;
        if (*flag == 'c' || *flag == 'm') {
            command->form = *flag == 'c' ? "code" : "module";
            *words = flag + 1;
            return words + !flag[1];
        }
        words += (*flag == 'W' || *flag == 'X') && !flag[1] && words[1];
    }
    return words;
}
