/* Finds NVRTC. Wheels keep it where the loader does not look, and many programs load it late or never. */
#include "shim/bindings/nvrtc.h"
#include "shim/base/env.h"

#include <dlfcn.h>
#include <fnmatch.h>
#include <glob.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

enum { MOST_TRIED = 16 };

typedef struct {
    bool (*use)(const HvdNvrtc *, void *);
    void *argument;
    void *tried[MOST_TRIED];
    int count;
} Search;

typedef struct {
    const char *prefix;
    char path[PATH_MAX];
} Loaded;

static int folder_length(const char *path)
{
    return (int)(basename(path) - path);
}

/* NVRTC opens its builtins by name, and some releases do not look in their own folder. */
static void load_builtins(const HvdNvrtc *nvrtc)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*slibnvrtc-builtins.so.%d.%d", folder_length(nvrtc->path), nvrtc->path,
             nvrtc->major, nvrtc->minor);
    dlopen(path, RTLD_LAZY | RTLD_LOCAL);
}

static bool try_library(Search *search, const char *name)
{
    void *library = search->count < MOST_TRIED ? dlopen(name, RTLD_LAZY | RTLD_LOCAL) : NULL;
    struct link_map *map;
    for (int i = 0; i < search->count; i++)
        if (search->tried[i] == library)
            return false;
    if (!library || dlinfo(library, RTLD_DI_LINKMAP, &map) != 0)
        return false;
    search->tried[search->count++] = library;
    HvdNvrtc nvrtc = {.path = map->l_name};
#define LOOK_UP(field, symbol, parameters) &&(nvrtc.field = dlsym(library, #symbol))
    bool complete = true HVD_NVRTC_FUNCTIONS(LOOK_UP);
    if (!complete || nvrtc.version(&nvrtc.major, &nvrtc.minor) != NVRTC_OK)
        return false;
    load_builtins(&nvrtc);
    return search->use(&nvrtc, search->argument);
}

/* `place` is a pattern for folders, relative to that of `neighbour`. */
static bool try_place(Search *search, const char *neighbour, const char *place)
{
    char pattern[2 * PATH_MAX];
    size_t used = 0;
    for (int i = 0; i < folder_length(neighbour) && used < PATH_MAX; i++) {
        if (strchr("\\*?[{", neighbour[i]))
            pattern[used++] = '\\';
        pattern[used++] = neighbour[i];
    }
    /* libtorch adds a hash to the name. */
    snprintf(pattern + used, sizeof pattern - used, "%slibnvrtc{,-[0-9a-f][0-9a-f]*}.so.*", place);
    glob_t matches;
    if (glob(pattern, GLOB_BRACE, NULL, &matches) != 0)
        return false;
    bool done = false;
    for (size_t i = 0; !done && i < matches.gl_pathc; i++)
        done = try_library(search, matches.gl_pathv[i]);
    globfree(&matches);
    return done;
}

/* It goes up only within a known layout, because other users may write to a folder above. NVIDIA's wheels
 * have NVRTC in cuda_nvrtc up to CUDA 12, and in cu13 from then on. */
static bool try_beside(Search *search, const char *neighbour)
{
    static const struct {
        const char *neighbour, *place;
    } layouts[] = {
        {"*/*", ""},
        {"*/torch/lib/*", "../../nvidia/cu*/lib/"},
        {"*/nvidia/*/lib/*", "../../cu*/lib/"},
        {"*/lib/python*/site-packages/torch/lib/*", "../../../../"}, /* conda */
        {"*/libhvdshim*", "python*/site-packages/nvidia/cu*/lib/"},
    };
    for (size_t i = 0; i < sizeof layouts / sizeof *layouts; i++)
        if (fnmatch(layouts[i].neighbour, neighbour, 0) == 0 &&
            try_place(search, neighbour, layouts[i].place))
            return true;
    return false;
}

/* Only copies the path: a dlopen inside this callback could deadlock with another thread. */
static int find_loaded(struct dl_phdr_info *info, size_t size, void *data)
{
    (void)size;
    Loaded *loaded = data;
    return !strncmp(basename(info->dlpi_name), loaded->prefix, strlen(loaded->prefix)) &&
           snprintf(loaded->path, sizeof loaded->path, "%s", info->dlpi_name) > 0;
}

static bool try_all(Search *search, const char *const *neighbours)
{
    static const char *const prefixes[] = {"libtorch_cuda.", "libcudart", "libnccl", "libhvdshim"};
    static const char *const names[] = {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2",
                                        "libnvrtc.so"};
    Loaded loaded = {.prefix = "libnvrtc.so"};
    if (dl_iterate_phdr(find_loaded, &loaded) && try_library(search, loaded.path))
        return true;
    for (; neighbours && *neighbours; neighbours++)
        if (try_beside(search, *neighbours))
            return true;
    for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++) {
        loaded.prefix = prefixes[i];
        if (dl_iterate_phdr(find_loaded, &loaded) && try_beside(search, loaded.path))
            return true;
    }
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (try_library(search, names[i]))
            return true;
    const char *toolkit = hvd_env("CUDA_HOME");
    snprintf(loaded.path, sizeof loaded.path, "%s/lib64/libnvrtc.so", toolkit ? toolkit : "/usr/local/cuda");
    return try_library(search, loaded.path);
}

bool hvd_nvrtc_search(const char *const *neighbours, bool (*use)(const HvdNvrtc *, void *), void *argument)
{
    bool done = try_all(&(Search){.use = use, .argument = argument}, neighbours);
    dlerror(); /* clears our failed attempts, so that the program does not see them */
    return done;
}
