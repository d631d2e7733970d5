/* Follows a command through its launchers, wrappers and #! lines to the program. */
#include "launch/doctor/doctor.h"
#include "shim/base/file_io.h"
#include "shim/job/launcher_env.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* The pattern is strict, because the doctor runs any program that matches it. */
static const char pythons[] = "@(python|pypy)*([0-9.])?([dmt])";

/* The kernel reads this many bytes of a #! line. */
enum { LINE_BYTES = 256 };

/* Stores an absolute path, because a wrapper may change the folder before the file is read. */
void hvd_take_job_file(HvdCommand *command, const char *path)
{
    char folder[PATH_MAX / 2];
    bool relative = *path != '/' && getcwd(folder, sizeof folder);
    snprintf(command->job_file, PATH_MAX, "%s%s%s", relative ? folder : "", relative ? "/" : "", path);
}

static bool find(HvdCommand *command, const char *name, char path[PATH_MAX])
{
    struct stat status;
    if (hvd_find_program(name, path))
        return true;
    /* mpirun and srun also look in the working folder. */
    if (command->has_ranks && !command->by_hvdshim && snprintf(path, PATH_MAX, "./%s", name) < PATH_MAX &&
        hvd_is_runnable(path))
        return true;
    if (stat(name, &status) != 0)
        return hvd_problem("Program", "%s: %s", name,
                           strchr(name, '/') ? strerror(errno) : "not on the path");
    if (!S_ISREG(status.st_mode))
        return hvd_problem("Program", "%s is not a regular file", name);
    if (hvd_is_runnable(name))
        return hvd_problem("Program", "%s is not on the path; write ./%s", name, name);
    return hvd_problem("Program", "%s is not executable%s", name,
                       hvd_matches(name, "*.py") ? "; put python before it" : "");
}

/* The interpreter in a script's #! line, past any `env`. NULL for other files. */
static const char *interpreter_of(const char *path, char line[LINE_BYTES])
{
    hvd_read_text(path, line, LINE_BYTES);
    if (strncmp(line, "#!", 2) != 0)
        return NULL;
    line[strcspn(line, "\n")] = '\0';
    char *rest, *word = strtok_r(line + 2, " \t", &rest);
    while (word && (hvd_matches(basename(word), "env") || hvd_matches(word, "-* *=*")))
        word = strtok_r(NULL, " \t", &rest);
    return word;
}

static void pass(HvdCommand *command, const char *name)
{
    size_t used = strlen(command->through);
    snprintf(command->through + used, sizeof command->through - used, "%s%s", used ? ", " : "", name);
}

static bool is_torchrun(const char *script)
{
    return hvd_launcher_command(script, true) == HVD_BY_TORCHRUN;
}

/* torchrun starts the Python that it runs in. If pip could not name that in the #! line, it is in the same
 * folder as torchrun. */
static bool find_python_of_torchrun(HvdCommand *command)
{
    char line[LINE_BYTES], beside[PATH_MAX];
    const char *interpreter = interpreter_of(command->path, line);
    if (interpreter && hvd_matches(basename(interpreter), pythons))
        return find(command, interpreter, command->python);
    snprintf(beside, sizeof beside, "%.*spython3", (int)(basename(command->path) - command->path),
             command->path);
    return hvd_find_program(beside, command->python) || find(command, "python3", command->python);
}

/* Skips the options of Python and torchrun, and returns the arguments from the script or program on. Returns
 * NULL after a problem. */
static char **enter_python(HvdCommand *command, char **args)
{
    if (is_torchrun(*args)) {
        if (!find_python_of_torchrun(command))
            return NULL;
    } else {
        memcpy(command->python, command->path, PATH_MAX);
        args = hvd_skip_python(command, args);
        if (!*args || strcmp(command->form, "module") != 0 ||
            !(is_torchrun(*args) || hvd_matches(*args, "mpi4py mpi4py.run")))
            return args;
    }
    pass(command, basename(*args));
    return hvd_matches(*args, "mpi4py*") ? hvd_skip_python(command, args) : hvd_skip_torchrun(command, args);
}

static bool arrive(HvdCommand *command)
{
    char line[LINE_BYTES];
    const char *interpreter = interpreter_of(command->path, line);
    if (interpreter && strchr(interpreter, '\r'))
        return hvd_problem("Program", "%s has DOS line ends, so its #! line does not work", command->path);
    if (!interpreter || !hvd_matches(basename(interpreter), pythons))
        return true;
    command->form = "file";
    command->args[0] = command->path;
    return find(command, interpreter, command->python);
}

bool hvd_look_through(HvdCommand *command, char **args)
{
    while (*args) {
        const char *name = basename(*args);
        char **after = hvd_skip_launcher(command, args);
        if (after) {
            pass(command, name);
            args = after;
            continue;
        }
        command->args = args;
        if (!find(command, *args, command->path))
            return false;
        if (!hvd_matches(name, pythons) && !is_torchrun(name))
            return arrive(command);
        if (!(command->args = args = enter_python(command, args)))
            return false;
        if (!command->form)
            continue;
        if (!*args || !strcmp(*args, "-"))
            return hvd_problem("Program", "%s is given no script", name);
        return true;
    }
    return hvd_problem("Program", "none follows %s", command->through);
}
