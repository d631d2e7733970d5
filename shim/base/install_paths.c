#include "shim/base/install_paths.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* install.mk defines the relative paths between BINDIR and LIBDIR, and a name such as x86_64-linux-gnu. */
#ifndef HVD_TO_LIBDIR
#define HVD_TO_LIBDIR "../lib"
#define HVD_TO_BINDIR "../bin"
#define HVD_MULTIARCH ""
#endif

typedef bool Search(const char *folder, char out[PATH_MAX]);

static const char library[] = "libhvdshim.so", command[] = "hvdshim";

static bool is_at(const char *folder, const char *way, const char *name, char out[PATH_MAX])
{
    char resolved[PATH_MAX];
    struct stat status;
    return snprintf(out, PATH_MAX, "%s/%s", folder, way) < PATH_MAX && realpath(out, resolved) &&
           snprintf(out, PATH_MAX, "%s/%s", resolved, name) < PATH_MAX && stat(out, &status) == 0 &&
           S_ISREG(status.st_mode);
}

static bool library_near(const char *folder, char out[PATH_MAX])
{
    /* The last is the Python package: `pip install --target` drops lib/. */
    static const char *const ways[] = {
        ".", HVD_TO_LIBDIR, "../lib", "../lib64", ("../lib/" HVD_MULTIARCH), "../hvdshim"};
    for (size_t i = 0; i < sizeof ways / sizeof *ways; i++)
        if (is_at(folder, ways[i], library, out))
            return true;
    return false;
}

static bool is_multiarch(const char *folder)
{
    const char *tail = "/lib/" HVD_MULTIARCH;
    return strlen(folder) >= strlen(tail) && !strcmp(folder + strlen(folder) - strlen(tail), tail);
}

static bool command_near(const char *folder, char out[PATH_MAX])
{
    /* Two steps up from a plain lib/ would be another prefix. */
    return is_at(folder, ".", command, out) || is_at(folder, HVD_TO_BINDIR, command, out) ||
           is_at(folder, is_multiarch(folder) ? "../../bin" : "../bin", command, out);
}

static void cut_to_folder(char path[PATH_MAX])
{
    char *slash = strrchr(path, '/');
    if (slash)
        *slash = '\0';
    else
        memcpy(path, ".", sizeof ".");
}

/* Searches near the real file first, then near the link: a tree of links may join files stored apart. */
static bool find(const char *path, Search *search, const char *name, char out[PATH_MAX])
{
    char real[PATH_MAX], given[PATH_MAX];
    snprintf(given, sizeof given, "%s", path);
    cut_to_folder(given);
    bool exists = realpath(path, real);
    if (exists) {
        cut_to_folder(real);
        if (search(real, out) || search(given, out))
            return true;
    }
    bool fits = snprintf(out, PATH_MAX, "%s/%s", exists ? real : given, name) < PATH_MAX;
    errno = fits ? ENOENT : ENAMETOOLONG;
    return false;
}

bool hvd_install_find_library(const char *command_path, char out[PATH_MAX])
{
    return find(command_path, library_near, library, out) && access(out, R_OK) == 0;
}

bool hvd_install_find_command(const char *library_path, char out[PATH_MAX])
{
    return find(library_path, command_near, command, out) && access(out, X_OK) == 0;
}
