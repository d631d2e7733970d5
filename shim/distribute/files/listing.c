/* A folder's entries, merged over the layers. */
#include "shim/replica/files/internal.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Until a listing is settled, d_off holds the order of arrival, and a whiteout has this type. */
enum { GONE = DT_WHT };

static int add(HvdListing *listing, const struct dirent64 *entry, unsigned char type)
{
    if (listing->count == listing->capacity) {
        void *more = reallocarray(listing->entries, 2 * listing->capacity + 16, sizeof *listing->entries);
        if (!more)
            return -1;
        listing->entries = more;
        listing->capacity = 2 * listing->capacity + 16;
    }
    struct dirent64 *copy = malloc(entry->d_reclen);
    if (!copy)
        return -1;
    memcpy(copy, entry, entry->d_reclen);
    copy->d_type = type;
    copy->d_off = (off64_t)listing->count;
    listing->entries[listing->count++] = copy;
    return 0;
}

static int read_layer(HvdLayer layer, const char *name, HvdListing *listing)
{
    char path[PATH_MAX];
    DIR *folder = hvd_layer_path(layer, name, path) == 0 ? opendir(path) : NULL;
    if (!folder)
        return errno == ENOENT || errno == ENOTDIR || errno == ELOOP ? 0 : -1;
    int result = 0;
    for (const struct dirent64 *entry; result == 0 && (entry = readdir64(folder));) {
        char target[sizeof HVD_WHITEOUT + 1] = "";
        if (layer != HVD_LAYER_REAL && (entry->d_type == DT_LNK || entry->d_type == DT_UNKNOWN) &&
            readlinkat(dirfd(folder), entry->d_name, target, sizeof target - 1) < 0)
            target[0] = '\0';
        /* The journal may lie in the working folder. */
        bool ours = !strcmp(entry->d_name, basename(hvd_view.home[HVD_LAYER_JOURNAL]));
        result = add(listing, entry, ours || !strcmp(target, HVD_WHITEOUT) ? GONE : entry->d_type);
    }
    closedir(folder);
    return result;
}

static int by_arrival(const void *a, const void *b)
{
    off64_t left = (*(struct dirent64 *const *)a)->d_off, right = (*(struct dirent64 *const *)b)->d_off;
    return (left > right) - (left < right);
}

static int by_name(const void *a, const void *b)
{
    int order = strcmp((*(struct dirent64 *const *)a)->d_name, (*(struct dirent64 *const *)b)->d_name);
    return order ? order : by_arrival(a, b);
}

/* Of entries with one name the highest layer's, which came last, holds. It takes the place of the first. */
static void settle(HvdListing *listing, bool sorted)
{
    struct dirent64 **entries = listing->entries;
    size_t kept = 0;
    if (!entries)
        return;
    qsort(entries, listing->count, sizeof *entries, by_name);
    for (size_t i = 0; i < listing->count; i++) {
        bool covered = i + 1 < listing->count && !strcmp(entries[i]->d_name, entries[i + 1]->d_name);
        if (covered)
            entries[i + 1]->d_off = entries[i]->d_off;
        if (covered || entries[i]->d_type == GONE)
            free(entries[i]);
        else
            entries[kept++] = entries[i];
    }
    listing->count = kept;
    if (!sorted)
        qsort(entries, kept, sizeof *entries, by_arrival);
}

/* File systems list in different orders, and programs make data sets from listings. So a folder that a rank
 * has changed is sorted. */
static bool is_changed(const HvdNode *node)
{
    if (!hvd_view_is_real())
        return node->layers & HVD_IN(HVD_LAYER_OWN);
    /* Beneath a whiteout the journal has nothing, and the folder is new. */
    char path[PATH_MAX];
    struct stat status;
    if (hvd_layer_path(HVD_LAYER_JOURNAL, node->name, path) != 0)
        return false;
    size_t asked = strlen(path);
    while (lstat(path, &status) != 0 && strrchr(path, '/'))
        *strrchr(path, '/') = '\0';
    return strlen(path) == asked || !S_ISDIR(status.st_mode);
}

int hvd_node_list(const HvdNode *node, HvdListing *listing)
{
    /* The journal is read after the real folder, so it covers whatever rank 0 has changed until then. */
    unsigned layers = node->layers;
    if (!hvd_view_is_real() && layers & HVD_IN(HVD_LAYER_REAL))
        layers |= HVD_IN(HVD_LAYER_JOURNAL);
    *listing = (HvdListing){0};
    for (int layer = HVD_LAYER_REAL; layer >= 0; layer--) {
        if (layers & HVD_IN(layer) && read_layer(layer, node->name, listing) != 0) {
            hvd_listing_free(listing);
            return -1;
        }
    }
    settle(listing, is_changed(node));
    return 0;
}

int hvd_files_list(int folder, HvdListing *listing)
{
    HvdNode node;
    if (hvd_node_resolve(folder, ".", true, &node) != 0 || node.exempt)
        return 0;
    if (hvd_view_is_real() && !is_changed(&node) &&
        faccessat(folder, basename(hvd_view.home[HVD_LAYER_JOURNAL]), F_OK, 0) != 0)
        return 0;
    return hvd_node_list(&node, listing) == 0 ? 1 : -1;
}

void hvd_listing_free(HvdListing *listing)
{
    for (size_t i = 0; i < listing->count; i++)
        free(listing->entries[i]);
    free(listing->entries);
    *listing = (HvdListing){0};
}

int hvd_node_each(const HvdNode *node, int (*visit)(HvdNode *child, void *context), void *context)
{
    HvdListing listing;
    HvdNode child;
    int result = hvd_node_list(node, &listing);
    for (size_t i = 0; result == 0 && i < listing.count; i++) {
        const char *name = listing.entries[i]->d_name;
        if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0)
            result = hvd_node_child(node, name, &child) != 0 ? -1 : visit(&child, context);
    }
    hvd_listing_free(&listing);
    return result;
}
