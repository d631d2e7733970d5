/* A folder's entries, merged over the layers. */
#include "shim/distribute/files/internal.h"

#include <stdlib.h>
#include <unistd.h>

int hvd_listing_add(HvdListing *listing, const struct dirent64 *entry)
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
    copy->d_off = (off64_t)listing->count; /* the order of arrival, for sorting back */
    listing->entries[listing->count++] = copy;
    return 0;
}

int hvd_listing_read(HvdLayer layer, const char *name, HvdListing *listing)
{
    char path[PATH_MAX];
    DIR *folder = hvd_layer_path(layer, name, path) == 0 ? opendir(path) : NULL;
    if (!folder)
        return errno == ENOENT || errno == ENOTDIR || errno == ELOOP ? 0 : -1;
    int result = 0;
    for (const struct dirent64 *entry; result == 0 && (entry = readdir64(folder));) {
        char target[sizeof HVD_WHITEOUT + 1] = "";
        /* The journal may lie in the working folder. */
        if (!strcmp(entry->d_name, basename(hvd_view.home[HVD_LAYER_JOURNAL])))
            continue;
        if (layer != HVD_LAYER_REAL && (entry->d_type == DT_LNK || entry->d_type == DT_UNKNOWN) &&
            readlinkat(dirfd(folder), entry->d_name, target, sizeof target - 1) < 0)
            target[0] = '\0';
        result = hvd_listing_add(listing, entry);
        if (result == 0 && !strcmp(target, HVD_WHITEOUT))
            listing->entries[listing->count - 1]->d_type = DT_WHT;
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

void hvd_listing_sort(HvdListing *listing)
{
    if (listing->entries)
        qsort(listing->entries, listing->count, sizeof *listing->entries, by_name);
}

/* A name may be in several layers. The entry of the highest one counts, and takes the position of the lowest.
 */
static void merge(HvdListing *listing)
{
    struct dirent64 **entries = listing->entries;
    size_t kept = 0;
    if (!entries)
        return;
    hvd_listing_sort(listing);
    for (size_t i = 0; i < listing->count; i++) {
        bool covered = i + 1 < listing->count && !strcmp(entries[i]->d_name, entries[i + 1]->d_name);
        if (covered)
            entries[i + 1]->d_off = entries[i]->d_off;
        if (covered || entries[i]->d_type == DT_WHT)
            free(entries[i]);
        else
            entries[kept++] = entries[i];
    }
    listing->count = kept;
    qsort(entries, kept, sizeof *entries, by_arrival);
}

int hvd_node_list(const HvdNode *node, HvdListing *listing)
{
    /* The journal is read after the real folder, so it covers whatever rank 0 has changed until then. */
    unsigned layers = node->layers;
    if (!hvd_view_is_real() && layers & HVD_IN(HVD_LAYER_REAL))
        layers |= HVD_IN(HVD_LAYER_JOURNAL);
    *listing = (HvdListing){0};
    for (int layer = HVD_LAYER_REAL; layer >= 0; layer--) {
        if (layers & HVD_IN(layer) && hvd_listing_read(layer, node->name, listing) != 0) {
            hvd_listing_free(listing);
            return -1;
        }
    }
    if (layers != HVD_IN(HVD_LAYER_REAL))
        merge(listing);
    return 0;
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
        if (!hvd_is_dots(name))
            result = hvd_node_child(node, name, &child) != 0 ? -1 : visit(&child, context);
    }
    hvd_listing_free(&listing);
    return result;
}
