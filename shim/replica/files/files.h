/* What the ranks see of the file system in `distribute`. docs/architecture.md has the reasoning.
 *
 * Rank 0 works on the real files. Before it first changes a path, it keeps the old state in the job's
 * journal. Every other rank sees its own scratch layer, over the journal, over the real files. That is the
 * file system as it was when the job began, plus the rank's own changes: what one process would see, whoever
 * runs ahead.
 *
 * Nothing here takes a lock, and only listings allocate, because programs open files in signal handlers and
 * between vfork and exec. Functions that return an int give -1 and set errno on failure, as libc does. */
#pragma once

#include <dirent.h>
#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/stat.h>

/* `scratch` is NULL on rank 0. `shared` lists exempt paths, separated by colons. All are canonical. */
void hvd_files_start(const char *journal, const char *scratch, const char *shared);

/* Once, on a rank other than 0: also catches renames that bypass libc, here and in every process to come. */
void hvd_files_confine(void);

/* Calls between these two reach the real file system, and the functions below belong there. False, with no
 * leave owed, if the thread is there already or the process has no view. `reading` is also false on rank 0.
 */
bool hvd_files_enter(void);
bool hvd_files_enter_reading(void);
void hvd_files_leave(void);

/* What a call is about to do. With none of the first four, it only reads. */
enum {
    HVD_FILE_WRITE = 1,
    HVD_FILE_CREATE = 2,
    HVD_FILE_EXCLUSIVE = 4,
    HVD_FILE_ATTRIBUTES = 8,
    HVD_FILE_TRUNCATE = 16,
    HVD_FILE_NOFOLLOW = 32,
};

/* Where to make that call. */
typedef struct {
    char path[PATH_MAX];
    size_t frontier; /* the length of the first prefix that the journal did not have, or 0 */
    bool borrowed;   /* a real file or folder, which rank 0 may change at any moment */
    mode_t type;
} HvdPlace;

int hvd_files_locate(int folder, const char *path, unsigned intent, HvdPlace *place);

/* Ask after the call. If rank 0 got in between, drop the result and locate the file again. Keeps errno. */
bool hvd_files_stale(const HvdPlace *place);

/* Call on opening a place, before asking whether it is stale. Rank 0 then waits with its changes for the
 * close. */
void hvd_files_hold(const HvdPlace *place, int fd);

/* Whether a descriptor is for a real file that is not shared, where a lock of this rank would bar rank 0. */
bool hvd_files_is_borrowed(int fd);

int hvd_files_mkdir(int folder, const char *path, mode_t mode);
int hvd_files_remove(int folder, const char *path, bool is_folder);
int hvd_files_rename(int from_folder, const char *from, int to_folder, const char *to, unsigned flags);

/* Where to bind a Unix socket. Its address is too short for a path in the scratch layer. */
int hvd_files_locate_socket(const char *path, HvdPlace *place);

/* The path that the program knows an open folder by, or the working one. */
int hvd_files_folder_name(int folder, char out[PATH_MAX]);

/* Turns a place back into the path that the program knows. */
void hvd_files_name(char *path);

/* A folder may lie in several layers, so its identity is made from its name. `fd` is used if `place` is NULL.
 */
ino_t hvd_files_folder_id(const HvdPlace *place, int fd);

/* A folder's entries, as struct dirent64 records of d_reclen bytes. */
typedef struct {
    struct dirent64 **entries;
    size_t count, capacity;
} HvdListing;

/* Returns 1, 0 if the real listing will do, or -1. */
int hvd_files_list(int folder, HvdListing *listing);
void hvd_listing_free(HvdListing *listing);
