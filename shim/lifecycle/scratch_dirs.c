#include "shim/lifecycle/folders.h"
#include "shim/base/clock.h"
#include "shim/base/digest.h"
#include "shim/base/identity.h"
#include "shim/base/log.h"
#include "shim/base/tree.h"
#include "shim/base/variable.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { ROOM_FOR_NAME = 64 };

static _Noreturn void give_up(const char *path, const char *key)
{
    hvd_log(HVD_FATAL, "cannot keep the job's files in %s: %s; set %s in [files] to another folder", path,
            strerror(errno), key);
    _exit(EXIT_FAILURE);
}

/* Gives "<canonical folder>/", and returns its end. */
static char *find_parent(const char *pattern, const char *key, char path[PATH_MAX])
{
    char expanded[PATH_MAX];
    const char *temporary = hvd_variable("TMPDIR");
    if (!*pattern)
        snprintf(expanded, sizeof expanded, "%s",
                 temporary && access(temporary, W_OK) == 0 ? temporary : "/tmp");
    errno = ENAMETOOLONG;
    if (*pattern && !hvd_identity_expand_path((HvdIdentity){0, 1}, pattern, expanded, sizeof expanded))
        give_up(pattern, key);
    if (!realpath(expanded, path) || strlen(path) > PATH_MAX - ROOM_FOR_NAME)
        give_up(expanded, key);
    return stpcpy(path + strlen(path), path[1] ? "/" : "");
}

static void make_root(const char *home, const char *key)
{
    char root[PATH_MAX + ROOM_FOR_NAME];
    snprintf(root, sizeof root, "%s/root", home);
    if (mkdir(root, 0700) != 0 && errno != EEXIST)
        give_up(home, key);
}

void hvd_scratch_create(const HvdConfig *config, char path[PATH_MAX])
{
    stpcpy(find_parent(config->files_scratch_dir, "scratch_dir", path), "hvdshim-XXXXXX");
    if (!mkdtemp(path))
        give_up(path, "scratch_dir");
    make_root(path, "scratch_dir");
}

/* Lets go of it in any case. Moving it first makes it vanish at once for a late comer. */
static void remove_journal(const HvdJournalHold *hold, bool last)
{
    char doomed[PATH_MAX + ROOM_FOR_NAME], lock[PATH_MAX + ROOM_FOR_NAME];
    snprintf(doomed, sizeof doomed, "%s-%d", hold->path, (int)getpid());
    snprintf(lock, sizeof lock, "%s/lock", hold->path);
    struct stat held, named;
    if (last && fstat(hold->lock, &held) == 0 && stat(lock, &named) == 0 && held.st_ino == named.st_ino &&
        rename(hold->path, doomed) == 0)
        hvd_tree_erase(doomed);
    close(hold->lock);
    hvd_tree_erase(doomed); /* NFS keeps a folder while a file in it is open */
}

/* By a job with the same key, whose keepers were killed. */
static bool is_left_over(const HvdJournalHold *hold)
{
    char draw[PATH_MAX + ROOM_FOR_NAME];
    struct stat status;
    snprintf(draw, sizeof draw, "%s/draw", hold->path);
    return lstat(draw, &status) == 0 && flock(hold->lock, LOCK_EX | LOCK_NB) == 0;
}

const char *hvd_journal_path(const HvdConfig *config, uint64_t key, bool one_host, char path[PATH_MAX])
{
    bool in_scratch = one_host && !*config->files_journal_dir;
    const char *setting = in_scratch ? "scratch_dir" : "journal_dir";
    const char *parent = *config->files_journal_dir ? config->files_journal_dir : ".";
    char *name = find_parent(in_scratch ? config->files_scratch_dir : parent, setting, path);
    snprintf(name, ROOM_FOR_NAME, ".hvdshim-%016" PRIx64, hvd_mix(key, geteuid()));
    return setting;
}

void hvd_journal_hold(const HvdConfig *config, uint64_t key, bool one_host, HvdJournalHold *hold)
{
    const char *setting = hvd_journal_path(config, key, one_host, hold->path);
    char lock[PATH_MAX + ROOM_FOR_NAME];
    snprintf(lock, sizeof lock, "%s/lock", hold->path);
    /* A rank that is done at once may be removing it while we come. */
    for (int tries = 0;; tries++) {
        struct stat status;
        if (mkdir(hold->path, 0700) != 0 && errno != EEXIST)
            give_up(hold->path, setting);
        if (lstat(hold->path, &status) == 0 && (!S_ISDIR(status.st_mode) || status.st_uid != geteuid())) {
            errno = EPERM;
            give_up(hold->path, setting);
        }
        hold->lock = open(lock, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
        if (hold->lock < 0 && (errno != ENOENT || tries > 100))
            give_up(hold->path, setting);
        if (hold->lock < 0)
            continue;
        if (!tries && is_left_over(hold)) {
            remove_journal(hold, true);
            continue;
        }
        flock(hold->lock, LOCK_SH);
        if (fstat(hold->lock, &status) != 0 || status.st_nlink)
            break;
        close(hold->lock);
    }
    make_root(hold->path, setting);
}

void hvd_journal_release(HvdJournalHold *hold, int64_t patience, bool is_first)
{
    flock(hold->lock, LOCK_UN);
    int64_t deadline = hvd_now() + patience;
    int result = 0;
    while ((result = flock(hold->lock, LOCK_EX | LOCK_NB)) != 0 && errno == EWOULDBLOCK &&
           hvd_now() < deadline)
        nanosleep(&(struct timespec){0, HVD_MILLISECOND}, NULL);
    remove_journal(hold, result == 0 || (errno != EWOULDBLOCK && is_first));
}

uint64_t hvd_journal_draw(const HvdJournalHold *hold)
{
    char path[PATH_MAX + ROOM_FOR_NAME], text[ROOM_FOR_NAME] = "";
    snprintf(path, sizeof path, "%s/draw", hold->path);
    snprintf(text, sizeof text, "%016" PRIx64, hvd_mix((uint64_t)hvd_now(), (uint64_t)getpid()));
    /* A link is made with its content in one step, so the first to come decides. */
    if ((symlink(text, path) != 0 && errno != EEXIST) || readlink(path, text, sizeof text - 1) < 0)
        give_up(path, "scratch_dir");
    return strtoull(text, NULL, 16);
}
