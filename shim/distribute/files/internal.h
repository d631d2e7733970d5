/* What the files of the view share. */
#pragma once

#include "shim/base/file_io.h"
#include "shim/distribute/files/replay.h"

/* A layer is a folder that mirrors absolute paths. A link to this target hides the path in the layers below.
 */
#define HVD_WHITEOUT "\001hvdshim: gone"

/* Prefixes of the notes beside the journal's root: of a listing's order, and of a moved folder's old name. */
#define HVD_ORDER_PREFIX "order-"
#define HVD_NAME_PREFIX "name-"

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
    unsigned layers; /* the layer that has the file, or all that have the folder; 0 if missing */
    mode_t mode;
    size_t frontier;
} HvdNode;

static inline bool hvd_only_appends(int flags)
{
    return flags & O_APPEND && (flags & O_ACCMODE) == O_WRONLY;
}

static inline bool hvd_view_is_real(void)
{
    return hvd_view.layers == HVD_IN(HVD_LAYER_REAL);
}

static inline HvdLayer hvd_node_top(const HvdNode *node)
{
    return (HvdLayer)__builtin_ctz(node->layers);
}

/* The low byte of a key. */
typedef enum {
    HVD_OPERATION_STAT = 1,
    HVD_OPERATION_LSTAT,
    HVD_OPERATION_OPEN,
    HVD_OPERATION_READ,
    HVD_OPERATION_LIST,
    HVD_OPERATION_WRITE,
    HVD_OPERATION_COPY,
    HVD_OPERATION_ALTER,
    HVD_OPERATION_LINK,
    HVD_OPERATION_MKDIR,
    HVD_OPERATION_UNLINK,
    HVD_OPERATION_RMDIR,
    HVD_OPERATION_RENAME,
    HVD_OPERATION_LOCK,
    HVD_OPERATION_SPAWN,
    HVD_OPERATION_PIPE,
    HVD_OPERATION_PROGRAM,
} HvdOperation;

static inline uint64_t hvd_variant(uint64_t operation, uint64_t arguments)
{
    return arguments << 8 | (uint8_t)operation;
}

/* view_lookup.c */
int hvd_path_as_given(int folder, const char *path, char out[PATH_MAX]);
/* An unordered open. */
int hvd_view_open(int folder, const char *path, int flags, mode_t mode, HvdResolvedPath *place);
/* The name of an open file. False unless it has one in the view. */
bool hvd_descriptor_name(int fd, char name[PATH_MAX]);

/* resolve_path_in_layers.c. A missing last part is no failure. */
int hvd_node_resolve(int folder, const char *path, bool follow, HvdNode *node);
int hvd_node_child(const HvdNode *parent, const char *entry, HvdNode *child);
/* Looks the node up again, in these of its parent's layers. */
int hvd_node_probe(HvdNode *node, unsigned layers);
int hvd_layer_path(HvdLayer layer, const char *name, char path[PATH_MAX]);
int hvd_path_absolute(int folder, const char *path, char out[PATH_MAX]);
/* Where the journal keeps the first name of a real folder that rank 0 moves or removes. */
void hvd_journal_name_link(const struct stat *folder, char link[PATH_MAX + 64]);
bool hvd_journal_has(const char *name, size_t length);

/* layer_files.c */
bool hvd_is_whiteout(const char *path, const struct stat *status);
/* The length of the prefix of `name`, which may be all of it, that the layer has as something other than a
 * folder. 0 if there is none. */
size_t hvd_layer_covers(HvdLayer layer, const char *name);
/* Makes the folders above `name`. */
int hvd_layer_make_parents(HvdLayer layer, const char *name, char path[PATH_MAX]);
/* The same for an unordered change. It also adds `name` to the layer's filter. */
int hvd_layer_prepare(HvdLayer layer, const char *name, char path[PATH_MAX]);
HvdFilter *hvd_layer_filter(HvdLayer layer);
/* Puts a copy of `source` at `path` in one step, unless something is there. A folder's copy is empty. */
int hvd_layer_copy(HvdLayer layer, const char *source, const char *path, bool with_content);
int hvd_layer_hide(HvdLayer layer, const char *name);
/* Copies the first `bytes` to the same offsets, and leaves holes out. */
int hvd_copy_content(const char *source, int to, off_t bytes);
/* The two files must have the same size. */
bool hvd_have_same_content(const char *first, const char *second);
/* Whether some process can write to the file, or -1 if the file system does not tell. It drops this process's
 * POSIX locks on the file. */
int hvd_has_writers(const char *path);

/* listing.c */
/* Adds a folder's entries as the kernel gives them. Whiteouts get the type DT_WHT. */
int hvd_listing_read(HvdLayer layer, const char *name, HvdListing *listing);
int hvd_node_list(const HvdNode *node, HvdListing *listing);
/* Calls `visit` for each entry until it fails. */
int hvd_node_each(const HvdNode *node, int (*visit)(HvdNode *child, void *context), void *context);
void hvd_listing_sort(HvdListing *listing);

/* old_version_journal.c: rank 0's unordered changes. */
/* Whether the journal already says what was at `name`: by an entry, or because its folder is new. */
bool hvd_journal_is_kept(const char *name);
int hvd_journal_prepare(const HvdNode *node, unsigned intent);
int hvd_journal_remove(const HvdNode *node);
int hvd_journal_rename(HvdNode *from, HvdNode *to, unsigned flags);
/* Call this after a remove or a rename, with the node that was to disappear. Returns `result`, and keeps
 * errno. */
int hvd_journal_confirm(const HvdNode *node, int result);
/* Turns the whiteout of a real folder into a folder with a whiteout for each entry. */
int hvd_journal_split(const char *name);
/* After an ordered change: lets the other ranks see what is really there. */
void hvd_journal_expose(const char *name);

/* nonzero_rank_writes.c: the other ranks' unordered changes. */
/* Logs that a file could not be copied into the layer. Keeps errno. */
void hvd_scratch_complain(const char *name);
int hvd_scratch_prepare(const HvdNode *node, unsigned intent, char path[PATH_MAX]);
int hvd_scratch_mkdir(HvdNode *node, mode_t mode);
int hvd_scratch_remove(HvdNode *node, bool is_folder);
int hvd_scratch_rename(HvdNode *from, HvdNode *to, unsigned flags);

/* call_keys.c */
uint64_t hvd_key(uint64_t operation, int folder, const char *path);
/* Most files are in no layer, and can be opened directly. Returns the digest of the path's last part if the
 * Bloom filters can decide that for this path, or else 0. */
uint64_t hvd_shortcut_for(int folder, const char *path);
/* Ask again after the call on the file, because rank 0 adds a name to the filter just before it changes the
 * file. `inode` may be 0. */
bool hvd_is_in_no_layer(uint64_t leaf, ino_t inode);

/* queries.c */
HvdAnswer hvd_answer(int result, const struct stat *status);
/* Whether rank 0's answer does not apply: the path is exempt, or this rank has a file of its own there. */
bool hvd_is_own(int folder, const char *path, bool follow, HvdNode *node);

/* open_for_reading.c */
int hvd_open_reading(int folder, const char *path, int flags);

/* same_file_check.c */
bool hvd_is_same_file(const HvdAnswer *theirs, const HvdAnswer *ours);
bool hvd_is_unchanged(const HvdAnswer *theirs, const HvdAnswer *ours);
/* After an ordered open. Returns whether the comparison with rank 0's file is left for later. */
bool hvd_same_file_postpone_check(int fd, const char *path, const HvdAnswer *theirs);
/* Makes that comparison now, if it is still owed. */
void hvd_same_file_check(void);
/* Lets the program's own fstat serve for that comparison. */
void hvd_same_file_note_fstat(int fd, const struct stat *status);
_Noreturn void hvd_same_file_fail(const char *path);

/* detect_shared_fs.c */
bool hvd_is_on_network(const char *path);
/* Whether rank 0's file of this name is the one that this host has. */
bool hvd_is_common(const char *name);
/* Makes a network file system forget what it has cached about a name. */
void hvd_revalidate(const char *name);

/* modifying_calls.c */
int hvd_open_writing(int folder, const char *path, int flags, mode_t mode);

/* private_copy_lifetime.c. All but the first three need the layer's lock. */
bool hvd_copies_may_have(uint64_t leaf, ino_t real_inode);
HvdCopy *hvd_copies_find(const char *name);
/* Deletes the copies that are closed. It takes the lock itself. Rank 0 must have passed this point. */
void hvd_copies_drop(void);
/* Opens a copy of the file that rank 0 has just opened. */
int hvd_copies_open(const char *name, int flags, bool is_new, const HvdAnswer *real);
/* Lists what an unordered call has left at `name`, in case rank 0 writes that file too. */
void hvd_copies_add(const char *name, int fd);
/* Completes a copy that was made for appending. `copy` may be NULL. */
void hvd_copies_fill(HvdCopy *copy);
/* After rank 0 has taken or released a lock. */
void hvd_copies_refresh(const char *name, int fd, int lock_type, const HvdAnswer *real);
/* Whether a private file is a pid file. With rank 0's in its place, the program would signal a stranger. */
bool hvd_names_own_process(const char *path);
/* Stops tracking the copy, and leaves it for sweep_layers.c to judge. */
void hvd_copies_release(HvdCopy *copy);
/* These take a file or a whole tree. */
void hvd_copies_erase(const char *name);
void hvd_copies_move(const char *from, const char *to, bool is_exchange);

/* redirect_open_readers.c. Moves this process's read-only descriptors of one file to another. False if it has
 * none. */
bool hvd_readers_move(const struct stat *from, const char *to);
/* Rank 0 waits until no other rank has the real file open. */
void hvd_readers_await(const char *name);
/* The cleanup daemon's side of that. Returns whether rank 0 is asking. */
bool hvd_readers_answer(void);

/* sweep_layers.c */
/* Removes the folders above `name` from the scratch layer, as far as they add nothing to the real ones. */
void hvd_sweep_parents(const char *name);

/* host_relay.c. Returns whether anything has moved. */
bool hvd_relay(bool is_last);
void hvd_relay_path(int rank, char path[PATH_MAX + 64]);

/* replay_stream_assignment.c */
void hvd_streams_start(HvdStream inherited);
bool hvd_files_are_own(void);

/* dataloader_write_guard.c */
bool hvd_files_is_loading(void);
/* Counts a change that loading makes. If it is refused, errno says so. */
bool hvd_files_refuses_change(const char *path);

/* seccomp_rename.c */
void hvd_seccomp_handle_renames(void);
/* renameat2, past the trap. */
int hvd_rename(int from_folder, const char *from, int to_folder, const char *to, unsigned flags);
/* modifying_calls.c: a rename that rank 0 makes without recording it. */
int hvd_rename_unordered(int from_folder, const char *from, int to_folder, const char *to, unsigned flags);
