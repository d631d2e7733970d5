/* The view: what the ranks see of the file system in `distribute`. docs/architecture.md has the reasoning.
 *
 * Rank 0 works on the real files, and records its calls. Another rank that makes the same call at the same
 * point takes rank 0's answer. A change is made once, by rank 0, when all ranks have come to it. Such calls
 * are *ordered*.
 *
 * The rest are unordered: calls of other threads and of workers, and calls that only some ranks make. Before
 * rank 0 makes an unordered change, it keeps the old state in the job's journal. Every other rank makes its
 * change in a private scratch layer, and looks for a file there, then in the journal, then among the real
 * files. Both layers are emptied when all ranks have passed the changes.
 *
 * Only listings allocate, because programs open files in signal handlers and between vfork and exec.
 * Functions that return an int give -1 and set errno on failure, as libc does. */
#pragma once

#include <dirent.h>
#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/types.h>

/* Setting up. */

typedef struct {
    int rank, size;
    bool is_local;     /* all ranks are on this host */
    bool has_leader;   /* rank 0 works on the real files, which under `verify` it does not */
    bool has_own_data; /* ranks train on batches of their own, so their files may differ */
    int64_t timeout;   /* how long a rank waits for another to come to a call */
    int number;        /* of the shared state; hvd_files_create sets it */
} HvdFilesPlan;

/* Once for each rank. Makes its shared memory in `folder`, and returns the path for hvd_files_start. */
const char *hvd_files_create(HvdFilesPlan plan, const char *journal, const char *folder);

/* Names the ring that holds one process's ordered calls, and their first position. A `since` of 0 means that
 * the process has no such calls. */
typedef struct {
    uint64_t ring, since;
} HvdStream;

#define HVD_FIRST_STREAM ((HvdStream){0, 1})

/* `scratch` is NULL on rank 0. `shared` lists exempt paths, separated by colons. All are canonical. */
void hvd_files_start(const char *memory, const char *journal, const char *scratch, const char *shared,
                     HvdStream stream);

/* Once, on a rank other than 0: also catches renames that bypass libc, here and in every process to come. */
void hvd_files_trap_renames(void);

/* For the rank's cleanup daemon, which empties the layers and connects the hosts. Returns when to call it
 * again. */
int64_t hvd_files_tend(void);
void hvd_files_end(void);

/* Between enter and leave, libc's functions reach the real file system. Entering fails, and needs no leave,
 * if the thread has entered already or the process has no view. `enter_reading` also fails for rank 0's
 * unordered calls, which need no help. */
bool hvd_files_enter(void);
bool hvd_files_enter_reading(void);
void hvd_files_leave(void);
bool hvd_files_can_enter(void);
bool hvd_files_are_real(void);

/* Processes, threads and collectives. */

/* Allocates a stream for a child that is about to start. Afterwards, pass hvd_files_assign its id, or 0 if it
 * did not start. */
HvdStream hvd_files_branch(void);
void hvd_files_assign(HvdStream stream, pid_t pid);
HvdStream hvd_files_stream_for_exec(void);
void hvd_files_follow(HvdStream stream);
void hvd_files_unfollow(void);
/* Ends the stream of a program that will not load the shim. */
void hvd_files_abandon(HvdStream stream);

/* From now on this process does whatever work it is handed, which differs between the ranks. */
void hvd_files_become_worker(void);
/* The same. In addition, this rank's files are never replaced by different ones of rank 0's. */
void hvd_files_keep_own(void);

/* Which samples this thread is loading. A rank that loads only its own may change no file, since the real
 * files would lack the other samples' changes. */
typedef enum { HVD_LOADING_NONE, HVD_LOADING_ALL, HVD_LOADING_OWN } HvdLoading;
void hvd_files_loading(int now);
/* Whether the thread has made or tried a change since that call. */
int hvd_files_has_changed(void);
/* Between these two, while it loads, this thread's writes to `fd` go to a memfd. The second returns that for
 * the caller to close, or -1 if nothing was written. */
void hvd_files_divert(int fd);
int hvd_files_take_diverted(int fd);
/* The descriptor for a write to `fd`. If loading writes to a file that is not diverted, that counts as a
 * change. */
int hvd_files_before_write(int fd);

/* Between a +1 and a -1, this thread's calls are unordered. */
void hvd_files_aside(int change);

/* Makes this thread the ordered one, or gives that back to the main thread. */
void hvd_files_order_thread(int is_this_one);

/* How often the rank has started this program before. */
uint64_t hvd_files_count_start(uint64_t program);
/* After exec. Returns rank 0's seed, if it starts this program at the same point. */
uint64_t hvd_files_begin_program(uint64_t program, uint64_t seed);

/* Call `enter` before a collective of all ranks, broadcast rank 0's result in that collective, and pass it to
 * `leave` on every rank. */
uint64_t hvd_files_enter_collective(void);
void hvd_files_leave_collective(uint64_t position);

/* What the ranks exchange when they begin to train. Call both inside the view. */
typedef struct {
    HvdStream stream;
    int number;
    bool sees_journal;
} HvdFilesPeerInfo;

HvdFilesPeerInfo hvd_files_peer_info(void);
void hvd_files_meet(const HvdFilesPeerInfo *first, size_t stride);

/* The calls themselves. All belong inside the view. */

/* A call's intent. With none of the first four flags, it only reads. */
enum {
    HVD_FILE_WRITE = 1,
    HVD_FILE_CREATE = 2,
    HVD_FILE_EXCLUSIVE = 4,
    HVD_FILE_ATTRIBUTES = 8,
    HVD_FILE_TRUNCATE = 16,
    HVD_FILE_NOFOLLOW = 32,
    HVD_FILE_SYMLINK = 64,  /* what it creates is a symbolic link */
    HVD_FILE_PRIVATE = 128, /* each rank needs its own, as of a pipe or a socket */
};

unsigned hvd_files_intent(int open_flags);

/* The path, in a layer or among the real files, on which to make the call. */
typedef struct {
    char path[PATH_MAX];
    size_t frontier; /* the length of the first prefix that the journal did not have, or 0 */
    bool borrowed;   /* a real file or folder, which rank 0 may change at any moment */
    bool in_layer;   /* one that may be taken out of its layer at any moment */
    mode_t type;     /* 0 unless `path` is canonical, or in a layer */
} HvdResolvedPath;

/* Resolves a path as for an unordered call. */
int hvd_files_locate(int folder, const char *path, unsigned intent, HvdResolvedPath *place);

/* stat(). An ordered call gets rank 0's `status`. `place` is where this rank can use the file. */
int hvd_files_find(int folder, const char *path, unsigned intent, HvdResolvedPath *place,
                   struct stat *status);

/* Whether the file has changed layers during a call on it. If so, drop the result and locate the file again.
 * Keeps errno. */
bool hvd_files_stale(const HvdResolvedPath *place);

int hvd_files_open(int folder, const char *path, int flags, mode_t mode);

/* Whether an ordered read of this descriptor must end where rank 0's did. Also works outside the view. */
bool hvd_files_is_watched(int fd);
ssize_t hvd_files_read(int fd, void *buffer, size_t bytes);

/* Changes one path. If this rank has to act, `make` is called with the resolved path. `what` is a digest of
 * the operation and its arguments, by which the ranks match their calls. */
typedef int HvdMakeChange(const char *place, const void *arguments);
int hvd_files_change(int folder, const char *path, unsigned intent, uint64_t what, HvdMakeChange *make,
                     const void *arguments);
int hvd_files_link(int from_folder, const char *from, int to_folder, const char *to, int flags);
int hvd_files_mkdir(int folder, const char *path, mode_t mode);
int hvd_files_remove(int folder, const char *path, bool is_folder);
int hvd_files_rename(int from_folder, const char *from, int to_folder, const char *to, unsigned flags);

/* Calls `lock` if this rank has to take or release the lock itself. `type` is F_RDLCK, F_WRLCK or F_UNLCK. */
int hvd_files_lock(int fd, int type, int (*lock)(int fd, const void *arguments), const void *arguments);

/* Whether a descriptor is for a real file that is not shared, which this rank may neither change nor lock. */
bool hvd_files_is_borrowed(int fd);

/* Where to bind a Unix socket. Its address is too short for a path in the scratch layer. */
int hvd_files_locate_socket(const char *path, HvdResolvedPath *place);

/* The path that the program knows an open folder by, or the working one. */
int hvd_files_folder_name(int folder, char out[PATH_MAX]);
void hvd_files_note_chdir(void);

/* Turns a path inside a layer back into the path that the program knows. */
void hvd_files_name(char *path);

/* Whether a path is plainly one of the kernel's, such as /proc/self/maps. The view leaves those alone. */
bool hvd_files_is_virtual(const char *path);
/* Whether such a path could reach an ordinary file, through one of a process's links. */
bool hvd_files_may_lead_out(const char *path);

/* What sets this rank's named semaphores apart, or NULL if it uses the real ones. */
const char *hvd_files_semaphore_suffix(void);

/* Corrects the result of fstat: an open copy gets the identity of the real file that it stands for. */
void hvd_files_identify(int fd, struct stat *status);

/* A folder may lie in several layers, so its identity is made from its name. `fd` is used if `place` is NULL.
 */
ino_t hvd_files_folder_id(const HvdResolvedPath *place, int fd);

/* A folder's entries, as struct dirent64 records of d_reclen bytes. */
typedef struct {
    struct dirent64 **entries;
    size_t count, capacity;
} HvdListing;

/* Returns 1, 0 if the real listing will do, or -1. */
int hvd_files_list(int folder, HvdListing *listing);
int hvd_listing_add(HvdListing *listing, const struct dirent64 *entry);
void hvd_listing_free(HvdListing *listing);
