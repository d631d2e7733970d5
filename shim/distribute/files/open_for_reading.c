/* Opening a file to read it. In an ordered call every rank gets the file that rank 0 got, up to the same end.
 */
#include "shim/base/digest.h"
#include "shim/base/log.h"
#include "shim/distribute/files/internal.h"

#include <stdlib.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    MOST_ATTEMPTS = 1000,
    ATTEMPTS_WHILE_WRITTEN = 4,
    BURST = 64,
    BURST_BETWEEN_HOSTS = 8,
    RECENT = 64,
    KINDS = 61,
    MOST_WATCHED = 256,
    MOST_SUBSTITUTES = 8,
    SMALL_BYTES = 4096,
};

/* Files that all ranks have opened together, by descriptor. */
static struct {
    uint64_t key;
    ino_t inode;
    bool is_own;
} watched[MOST_WATCHED];

/* The copies that were last opened in place of real files. fstat must report the real file's identity,
 * because `cp` and `tar` compare it with what stat has told them. */
typedef struct {
    HvdAnswer copy, original;
} Substitute;
static Substitute substitutes[MOST_SUBSTITUTES];
static size_t substitutes_made;

void hvd_files_identify(int fd, struct stat *status)
{
    hvd_same_file_note_fstat(fd, status);
    for (size_t i = 1; i <= MIN(substitutes_made, MOST_SUBSTITUTES); i++) {
        const Substitute *entry = &substitutes[(substitutes_made - i) % MOST_SUBSTITUTES];
        if (entry->copy.inode == status->st_ino && entry->copy.mtime == hvd_nanoseconds(status->st_mtim)) {
            status->st_ino = entry->original.inode;
            status->st_dev = entry->original.device;
            status->st_mtim = hvd_timespec(entry->original.mtime);
            status->st_ctim = hvd_timespec(entry->original.ctime);
            return;
        }
    }
}

static HvdAnswer describe(int fd)
{
    struct stat status;
    return hvd_answer(fd < 0 ? -1 : (int)syscall(SYS_fstat, fd, &status), &status);
}

/* Jobs that start together replace each other's .pyc files, and any version will do. */
static bool is_byte_code(const char *path)
{
    const char *extension = strrchr(path, '.');
    return extension && !strcmp(extension, ".pyc");
}

/* A file may be replaced from outside after rank 0 has opened it and before another rank has, so rank 0 waits
 * until they confirm. That is too slow for every file of a data set. So the waits are rate-limited for each
 * extension, except for a file that the program opens repeatedly or that has just changed. */
static bool can_check(uint64_t key, const char *path, const HvdAnswer *file)
{
    static uint64_t recent[RECENT];
    static int64_t allowances[KINDS];
    bool is_local = hvd_rank_files->plan.is_local;
    if (is_byte_code(path))
        return false;
    struct timespec coarse;
    clock_gettime(CLOCK_REALTIME_COARSE, &coarse);
    int64_t now = hvd_nanoseconds(coarse), price = (is_local ? 100 : 500) * HVD_MILLISECOND;
    int64_t *paid_until =
        &allowances[hvd_digest_text(file->mode & S_IFMT, strrchr(basename(path), '.')) % KINDS];
    bool is_recent = recent[key % RECENT] == key;
    recent[key % RECENT] = key;
    if (*paid_until > now + (is_local ? BURST : BURST_BETWEEN_HOSTS) * price)
        return is_recent || (S_ISREG(file->mode) && now - file->ctime < HVD_SECOND);
    *paid_until = MAX(*paid_until, now) + price;
    return true;
}

static int watch(int fd, bool is_together, uint64_t key, const HvdAnswer *file, bool is_own)
{
    if (fd >= 0 && fd < MOST_WATCHED) {
        watched[fd].key = is_together && S_ISREG(file->mode) && !hvd_rank_files->plan.has_own_data ? key : 0;
        watched[fd].inode = file->inode;
        watched[fd].is_own = is_own;
    }
    if (fd < 0)
        errno = file->error;
    return fd;
}

static int open_first(uint64_t key, int folder, const char *path, int flags)
{
    for (int attempt = 1;; attempt++) {
        int fd = openat(folder, path, flags);
        HvdAnswer answer = describe(fd);
        if (!(S_ISREG(answer.mode) || S_ISDIR(answer.mode)) || !can_check(key, path, &answer)) {
            hvd_replay_record(HVD_RECORD_QUERY, key, answer);
            return watch(fd, false, key, &answer, false);
        }
        HvdVote vote = hvd_replay_propose(HVD_RECORD_CHECK, key, answer, path);
        bool again = vote == HVD_VOTE_DIFFERENT && attempt < MOST_ATTEMPTS;
        HvdRecordKind outcome = vote ? HVD_RECORD_TOGETHER : HVD_RECORD_ALONE;
        hvd_replay_record(again ? HVD_RECORD_AGAIN : outcome, key, answer);
        if (!again)
            return watch(fd, vote, key, &answer, false);
        close(fd);
    }
}

static int open_unordered(int folder, const char *path, int flags)
{
    HvdResolvedPath place;
    uint64_t leaf = flags & O_PATH ? 0 : hvd_shortcut_for(folder, path);
    if (hvd_is_in_no_layer(leaf, 0)) {
        int fd = openat(folder, path, flags | O_NOFOLLOW);
        if ((fd >= 0 || errno == ENOENT) && hvd_is_in_no_layer(leaf, 0))
            return fd;
        hvd_close(fd);
    }
    return hvd_view_open(folder, path, flags, 0, &place);
}

typedef struct {
    int fd;
    HvdAnswer file;
    bool is_own, is_kept; /* the rank has its own file of that name; it was found in a layer */
} Opened;

/* The file that rank 0 opened is either the real one or a layer's copy: rank 0 may be ahead, or the file may
 * have changed from outside. If both match, the copy is taken, since nothing changes it any more. */
static Opened open_either(const HvdAnswer *theirs, int folder, const char *path, int flags)
{
    char name[PATH_MAX];
    HvdResolvedPath place;
    if (hvd_path_absolute(folder, path, name) != 0)
        return (Opened){-1, hvd_answer(-1, NULL), false, false};
    hvd_revalidate(name);
    int real = open(name, flags), kept = hvd_view_open(folder, path, flags, 0, &place);
    HvdAnswer file = describe(kept);
    bool is_kept = kept >= 0 && (file.mode & S_IFMT) == (theirs->mode & S_IFMT) &&
                   (place.in_layer || S_ISDIR(file.mode));
    bool is_alike = is_kept && (!S_ISREG(file.mode) ||
                                (file.size == theirs->size &&
                                 (file.mtime == theirs->mtime || hvd_have_same_content(place.path, name))));
    HvdAnswer ours = describe(real);
    if (real < 0)
        ours.error = ENOENT;
    if (is_alike || (is_kept && !hvd_is_unchanged(theirs, &ours))) {
        if (S_ISREG(file.mode))
            substitutes[substitutes_made++ % MOST_SUBSTITUTES] =
                (Substitute){file, hvd_rank_files->plan.is_local || real < 0 ? *theirs : ours};
        hvd_close(real);
        return (Opened){kept, file, false, true};
    }
    hvd_close(kept);
    return (Opened){real, ours, false, false};
}

static Opened open_like(const HvdRecord *record, int folder, const char *path, int flags)
{
    const HvdAnswer *theirs = &record->answer;
    HvdNode node;
    HvdResolvedPath place;
    uint64_t leaf = S_ISFIFO(theirs->mode) ? 0 : hvd_shortcut_for(folder, path);
    if (hvd_is_in_no_layer(leaf, theirs->inode)) {
        int fd = openat(folder, path, flags);
        bool may_postpone =
            record->kind == HVD_RECORD_QUERY && !is_byte_code(path) && hvd_is_in_no_layer(leaf, 0);
        if (may_postpone && hvd_same_file_postpone_check(fd, path, theirs))
            return (Opened){fd, *theirs, false, false};
        HvdAnswer ours = describe(fd);
        if (hvd_is_unchanged(theirs, &ours) && hvd_is_in_no_layer(leaf, 0))
            return (Opened){fd, ours, false, false};
        hvd_close(fd);
    }
    if (hvd_is_own(folder, path, !(flags & O_NOFOLLOW), &node)) {
        int fd = hvd_view_open(folder, path, flags, 0, &place);
        return (Opened){fd, describe(fd), true, false};
    }
    if (S_ISFIFO(theirs->mode) && !(flags & O_PATH)) {
        hvd_log(HVD_FATAL,
                "%s is a pipe from outside the job, and each rank would get a part of its data. Send that to "
                "standard input, which all ranks get, or to a file",
                path);
        _exit(EXIT_FAILURE);
    }
    return theirs->error ? (Opened){-1, *theirs, false, false} : open_either(theirs, folder, path, flags);
}

int hvd_open_reading(int folder, const char *path, int flags)
{
    HvdRecord record;
    if (!hvd_replay_is_ordered())
        return open_unordered(folder, path, flags);
    uint64_t key = hvd_key(hvd_variant(HVD_OPERATION_OPEN, (unsigned)flags), folder, path);
    if (hvd_view_is_real())
        return open_first(key, folder, path, flags);
    for (int attempt = 1; hvd_replay_match(key, false, path, &record); attempt++) {
        Opened opened = open_like(&record, folder, path, flags);
        bool is_settled = opened.is_own || opened.is_kept;
        /* A file that keeps growing would never look the same to all. */
        bool is_alike = (attempt < ATTEMPTS_WHILE_WRITTEN ? hvd_is_unchanged
                                                          : hvd_is_same_file)(&record.answer, &opened.file);
        HvdRecordKind outcome =
            hvd_replay_vote(&record, is_settled || is_alike ? HVD_VOTE_SAME : HVD_VOTE_DIFFERENT);
        if (outcome == HVD_RECORD_AGAIN) {
            hvd_close(opened.fd);
            continue;
        }
        if (!is_settled && !hvd_is_same_file(&record.answer, &opened.file) && !is_byte_code(path))
            hvd_same_file_fail(path);
        return watch(opened.fd, outcome == HVD_RECORD_TOGETHER, key, &opened.file, opened.is_own);
    }
    return open_unordered(folder, path, flags);
}

bool hvd_files_is_watched(int fd)
{
    hvd_same_file_check();
    return fd >= 0 && fd < MOST_WATCHED && watched[fd].key && hvd_replay_is_ordered();
}

/* A file may grow from outside, so the other ranks stop at the end that rank 0 has met. A small file may be a
 * setting that someone rewrites in place, so they take its bytes from rank 0. */
ssize_t hvd_files_read(int fd, void *buffer, size_t bytes)
{
    HvdAnswer file = describe(fd);
    if (!S_ISREG(file.mode) || file.inode != watched[fd].inode) { /* the number has been reused */
        watched[fd].key = 0;
        return read(fd, buffer, bytes);
    }
    off_t at = lseek(fd, 0, SEEK_CUR);
    uint64_t key = hvd_mix(hvd_mix(HVD_OPERATION_READ, watched[fd].key), (uint64_t)at);
    if (hvd_view_is_real()) {
        ssize_t count = read(fd, buffer, bytes);
        bool is_at_end = count >= 0 && (size_t)count < bytes,
             is_small = count >= 0 && at + count <= SMALL_BYTES && (is_at_end || file.size <= SMALL_BYTES);
        hvd_replay_record(HVD_RECORD_QUERY, key,
                          (HvdAnswer){.mode = is_small, .size = is_at_end || is_small ? count : INT64_MAX});
        hvd_replay_send(buffer, is_small ? (size_t)count : 0);
        return count;
    }
    if (!hvd_replay_share(key, "an open file", &file) || watched[fd].is_own)
        return read(fd, buffer, bytes);
    bytes = MIN(bytes, (size_t)file.size);
    if (!file.mode || !hvd_replay_receive(buffer, bytes))
        return read(fd, buffer, bytes);
    lseek(fd, (off_t)bytes, SEEK_CUR);
    return (ssize_t)bytes;
}
