/* Gives each of verify's runs the same standard input. A pipe can be read only once and may never end, so it
 * is read only as fast as a run consumes it, and saved for the later runs. A terminal is not passed on,
 * because the program's prompts are not shown. */
#include "launch/base/commands.h"
#include "launch/verify/verify.h"
#include "shim/base/log.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static enum { NO_INPUT, A_FILE, A_STREAM } kind;
static int copy, to_run = -1;
static off_t start, kept, given;
static bool has_ended;

bool hvd_replay_prepare(const char *folder)
{
    struct stat status;
    if (fstat(STDIN_FILENO, &status) != 0 || S_ISCHR(status.st_mode))
        return true;
    kind = S_ISREG(status.st_mode) ? A_FILE : A_STREAM;
    start = lseek(STDIN_FILENO, 0, SEEK_CUR);
    char path[PATH_MAX + 8];
    snprintf(path, sizeof path, "%s/input", folder);
    return kind == A_FILE || (copy = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600)) >= 0;
}

int hvd_replay_begin(void)
{
    if (kind == NO_INPUT)
        return open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (kind == A_FILE)
        return lseek(STDIN_FILENO, start, SEEK_SET) < 0 ? -1 : fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0);
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return -1;
    to_run = ends[1];
    given = 0;
    return ends[0];
}

struct pollfd hvd_replay_event(void)
{
    bool needs_more = to_run >= 0 && given == kept && !has_ended;
    return needs_more ? (struct pollfd){STDIN_FILENO, POLLIN, 0} : (struct pollfd){to_run, POLLOUT, 0};
}

void hvd_replay_advance(void)
{
    char chunk[PIPE_BUF]; /* a writable pipe takes this much without blocking */
    if (given == kept && !has_ended) {
        ssize_t count = read(STDIN_FILENO, chunk, sizeof chunk);
        has_ended = count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR);
        if (count > 0 && !hvd_write_all(copy, chunk, (size_t)count)) {
            hvd_log(HVD_ERROR, "cannot keep more of standard input, so it ends here: %s", strerror(errno));
            has_ended = true;
        }
        kept += count > 0 && !has_ended ? count : 0;
        return;
    }
    ssize_t count = given < kept ? pread(copy, chunk, sizeof chunk, given) : 0;
    if (count > 0 && write(to_run, chunk, (size_t)count) == count)
        given += count;
    else
        hvd_replay_end();
}

void hvd_replay_end(void)
{
    if (to_run >= 0)
        close(to_run);
    to_run = -1;
}
