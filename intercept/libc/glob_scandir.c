/* glob, scandir and nftw. libc's versions bypass our wrappers, so these use the view's calls. */
#include "intercept/libc/internal.h"

#include <ftw.h>
#include <glob.h>

static void *open_for_glob(const char *path)
{
    return opendir(path);
}

static struct dirent *read_for_glob(void *folder)
{
    return readdir(folder);
}

static void close_for_glob(void *folder)
{
    closedir(folder);
}

HVD_EXPORT int glob(const char *pattern, int flags, int (*on_error)(const char *, int), glob_t *matches)
{
    if (!(flags & GLOB_ALTDIRFUNC) && hvd_files_can_enter()) {
        flags |= GLOB_ALTDIRFUNC;
        matches->gl_opendir = open_for_glob;
        matches->gl_readdir = read_for_glob;
        matches->gl_closedir = close_for_glob;
        matches->gl_stat = stat;
        matches->gl_lstat = lstat;
    }
    return NEXT(glob)(pattern, flags, on_error, matches);
}

typedef int Filter(const struct dirent *entry);
typedef int Order(const struct dirent **first, const struct dirent **second);

static int scan(const char *path, Filter *filter, HvdListing *listing)
{
    DIR *folder = opendir(path);
    if (!folder)
        return -1;
    int result = 0;
    for (const struct dirent64 *entry; result == 0 && (entry = readdir64(folder));)
        if ((!filter || filter((const struct dirent *)entry)) &&
            (result = hvd_listing_add(listing, entry)) == 0)
            listing->entries[listing->count - 1]->d_off =
                entry->d_off; /* a listing numbers its entries anew */
    closedir(folder);
    if (result != 0)
        hvd_listing_free(listing);
    return result;
}

HVD_EXPORT int scandir(const char *path, struct dirent ***out, Filter *filter, Order *order)
{
    HvdListing listing = {0};
    if (!hvd_files_can_enter())
        return NEXT(scandir)(path, out, filter, order);
    if (scan(path, filter, &listing) != 0)
        return -1;
    if (listing.count > 1 && order)
        qsort(listing.entries, listing.count, sizeof(void *), (int (*)(const void *, const void *))order);
    *out = (struct dirent **)listing.entries; /* the caller frees the entries and the array */
    return (int)listing.count;
}

typedef int Visit(const char *path, const struct stat *status, int type, struct FTW *position);

typedef struct {
    char path[PATH_MAX];
    Visit *visit;
    int flags;
} Walk;

static int walk_entry(Walk *walk, struct FTW position);

static int walk_entries(Walk *walk, const HvdListing *listing, int level)
{
    size_t length = strlen(walk->path), base = length + (walk->path[length - 1] != '/');
    int result = 0;
    for (size_t i = 0; i < listing->count && !result; i++) {
        const char *name = listing->entries[i]->d_name;
        if (hvd_is_dots(name))
            continue;
        walk->path[length] = '/';
        result = snprintf(walk->path + base, PATH_MAX - base, "%s", name) < (int)(PATH_MAX - base)
                     ? walk_entry(walk, (struct FTW){(int)base, level})
                     : hvd_refuse(ENAMETOOLONG);
    }
    walk->path[length] = '\0';
    return result;
}

static int walk_entry(Walk *walk, struct FTW position)
{
    struct stat status;
    HvdListing listing = {0};
    if (lstat(walk->path, &status) != 0)
        return position.level ? walk->visit(walk->path, &status, FTW_NS, &position) : -1;
    if (!S_ISDIR(status.st_mode))
        return walk->visit(walk->path, &status, S_ISLNK(status.st_mode) ? FTW_SL : FTW_F, &position);
    if (scan(walk->path, NULL, &listing) != 0)
        return errno == EACCES ? walk->visit(walk->path, &status, FTW_DNR, &position) : -1;
    int result = walk->flags & FTW_DEPTH ? 0 : walk->visit(walk->path, &status, FTW_D, &position);
    if (!result)
        result = walk_entries(walk, &listing, position.level + 1);
    hvd_listing_free(&listing);
    return result || !(walk->flags & FTW_DEPTH) ? result
                                                : walk->visit(walk->path, &status, FTW_DP, &position);
}

/* This is how C programs remove a tree. Walks that follow links or change the working folder stay libc's. */
HVD_EXPORT int nftw(const char *path, Visit *visit, int descriptors, int flags)
{
    Walk walk = {.visit = visit, .flags = flags};
    if ((flags & ~FTW_DEPTH) != FTW_PHYS || !*path || strlen(path) >= PATH_MAX || !hvd_files_can_enter())
        return NEXT(nftw)(path, visit, descriptors, flags);
    for (char *end = stpcpy(walk.path, path); end > walk.path + 1 && end[-1] == '/';)
        *--end = '\0';
    return walk_entry(&walk, (struct FTW){(int)(basename(walk.path) - walk.path), 0});
}

/* On 64-bit processors these are the same functions. */
__asm__(".globl glob64, scandir64, nftw64\n"
        ".set glob64, glob\n"
        ".set scandir64, scandir\n"
        ".set nftw64, nftw");
