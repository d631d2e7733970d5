/* What the files of the view share. */
#pragma once

#include "shim/replica/files/files.h"

#include <errno.h>

/* A layer is a folder that mirrors absolute paths. A link to this target hides the path in the layers below.
 */
#define HVD_WHITEOUT "\001hvdshim: gone"

typedef enum { HVD_LAYER_OWN, HVD_LAYER_JOURNAL, HVD_LAYER_REAL, HVD_LAYER_COUNT } HvdLayer;

#define HVD_IN(layer) (1U << (layer))

typedef struct {
    char home[HVD_LAYER_REAL][PATH_MAX]; /* holds the layer's root, and drafts */
    char shared[2 * PATH_MAX];
    unsigned layers; /* those that this rank reads */
} HvdView;

extern HvdView hvd_view;

typedef struct {
    char name[PATH_MAX]; /* absolute, with no link but perhaps the last part; "" is the root */
    bool exempt;
    unsigned parent_layers;
    unsigned layers; /* the one that has it, or for a folder all that do; none if it does not exist */
    mode_t mode;
    size_t frontier;
} HvdNode;

static inline int hvd_refuse(int error)
{
    errno = error;
    return -1;
}

static inline bool hvd_view_is_real(void)
{
    return hvd_view.layers == HVD_IN(HVD_LAYER_REAL);
}

static inline HvdLayer hvd_node_top(const HvdNode *node)
{
    return (HvdLayer)__builtin_ctz(node->layers);
}

/* resolve.c. A missing last part is no failure. */
int hvd_node_resolve(int folder, const char *path, bool follow, HvdNode *node);
int hvd_node_child(const HvdNode *parent, const char *entry, HvdNode *child);
/* Looks the node up again, in these of its parent's layers. */
int hvd_node_probe(HvdNode *node, unsigned layers);
int hvd_layer_path(HvdLayer layer, const char *name, char path[PATH_MAX]);
/* Where the journal keeps the first name of a real folder that rank 0 moves or removes. */
void hvd_journal_name_link(const struct stat *folder, char link[PATH_MAX + 64]);
bool hvd_journal_has(const char *name, size_t length);

/* layer.c */
bool hvd_is_whiteout(const char *path, const struct stat *status);
/* Makes the folders above `name`. */
int hvd_layer_prepare(HvdLayer layer, const char *name, char path[PATH_MAX]);
/* Puts a copy of `source` at `path` in one step, unless something is there. A folder's copy is empty. */
int hvd_layer_copy(HvdLayer layer, const char *source, const char *path, bool with_content);
int hvd_layer_hide(HvdLayer layer, const char *name);

/* listing.c */
int hvd_node_list(const HvdNode *node, HvdListing *listing);
/* Calls `visit` for each entry until it fails. */
int hvd_node_each(const HvdNode *node, int (*visit)(HvdNode *child, void *context), void *context);

/* journal.c: rank 0's side. */
int hvd_journal_prepare(const HvdNode *node, unsigned intent);
int hvd_journal_remove(const HvdNode *node);
int hvd_journal_rename(HvdNode *from, HvdNode *to, unsigned flags);

/* After either, with the node that was to go. Returns `result`, and keeps errno. */
int hvd_journal_confirm(const HvdNode *node, int result);

/* scratch.c: the other ranks' side. */
int hvd_scratch_prepare(const HvdNode *node, unsigned intent, char path[PATH_MAX]);
int hvd_scratch_mkdir(HvdNode *node, mode_t mode);
int hvd_scratch_remove(HvdNode *node, bool is_folder);
int hvd_scratch_rename(HvdNode *from, HvdNode *to, unsigned flags);

/* trap.c */
void hvd_trap_handle(void);
/* renameat2, past the trap. */
int hvd_rename(int from_folder, const char *from, int to_folder, const char *to, unsigned flags);

/* A byte far beyond any data, which readers lock. */
#define HVD_HOLD_OFFSET ((off_t)1 << 62)
