/* The supervisor's side of standard input. One frame is in flight at a time, and nothing here blocks, so the
 * supervisor's loop can drive it. */
#include "launch/protocol/stdin_frames.h"
#include "launch/supervisor/supervisor.h"
#include "shim/base/digest.h"
#include "shim/base/env.h"
#include "shim/base/log.h"
#include "shim/lifecycle/scratch_dirs.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <termios.h>
#include <unistd.h>

typedef struct {
    int fd; /* -1 once nobody reads it */
    size_t written;
} Channel;

static struct {
    enum { OTHER, PIPE, SOCKET, TERMINAL } kind;
    Channel *channels;
    int count;
    char mailbox[PATH_MAX]; /* replaces the channels under a starter */
    uint64_t *fetched;      /* the last frame that each rank has fetched */
    int ranks;
    bool is_connected, is_in_mailbox;
    HvdFrame frame;
    size_t frame_bytes;
    uint64_t sent, taken; /* bytes of data: sent to the agents, and read by the fastest rank */
    bool has_ended, is_offered, is_wanted;
    int copy[2]; /* a pipe for tee */
    int mode;
    bool has_changed_mode;
    struct termios before;
} source;

static bool is_null_device(const struct stat *status)
{
    struct stat null;
    return S_ISCHR(status->st_mode) && stat("/dev/null", &null) == 0 && null.st_rdev == status->st_rdev;
}

static bool is_drained_pipe(const struct stat *status)
{
    struct pollfd input = {STDIN_FILENO, POLLIN, 0};
    return S_ISFIFO(status->st_mode) && poll(&input, 1, 0) > 0 && input.revents == POLLHUP;
}

void hvd_source_announce(const HvdJob *job, bool has_starter)
{
    struct stat status = {0};
    bool is_file = fstat(STDIN_FILENO, &status) != 0 || is_null_device(&status) || is_drained_pipe(&status) ||
                   (S_ISREG(status.st_mode) && !has_starter);
    source.kind = isatty(STDIN_FILENO)       ? TERMINAL
                  : S_ISFIFO(status.st_mode) ? PIPE
                  : S_ISSOCK(status.st_mode) ? SOCKET
                                             : OTHER;
    hvd_env_set(HVD_INPUT_VARIABLE, "%s",
                is_file                   ? HVD_INPUT_FILE
                : source.kind == TERMINAL ? HVD_INPUT_TERMINAL
                                          : HVD_INPUT_STREAM);
    if (is_file || !has_starter)
        return;
    source.ranks = hvd_input_reaches(1) ? job->size : 1;
    hvd_journal_path(&job->config, hvd_draw(), job->is_local, source.mailbox);
    hvd_env_set(HVD_MAILBOX_VARIABLE, "%s", source.mailbox);
}

static int open_channel(void)
{
    int ends[2];
    Channel *more = reallocarray(source.channels, (size_t)source.count + 1, sizeof *more);
    source.channels = more ? more : source.channels;
    if (!more || pipe2(ends, O_CLOEXEC) != 0)
        return -1;
    fcntl(ends[1], F_SETFL, O_NONBLOCK);
    more[source.count++] = (Channel){ends[1], 0};
    return ends[0];
}

/* Creates the mailbox, and returns /dev/null for the starter to read. If the mailbox cannot be created, the
 * agents report that once a rank needs input. */
static int open_mailbox(void)
{
    if (!(source.fetched = calloc((size_t)source.ranks, sizeof *source.fetched)))
        return -1;
    close(open(source.mailbox, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    return open("/dev/null", O_RDONLY | O_CLOEXEC);
}

int hvd_source_connect(void)
{
    source.is_connected = source.is_connected || pipe2(source.copy, O_CLOEXEC | O_NONBLOCK) == 0;
    int fd = !source.is_connected ? -1 : *source.mailbox ? open_mailbox() : open_channel();
    if (fd < 0)
        hvd_log(HVD_FATAL, "cannot pass standard input on: %s; run with </dev/null if it is not needed",
                strerror(errno));
    return fd;
}

/* NFS shows the data to other hosts on close. After a failure the mailbox is removed, and the agents then
 * stop any rank that waits for input. */
static void fill_mailbox(size_t bytes)
{
    int fd = open(source.mailbox, O_WRONLY | O_TRUNC | O_NOFOLLOW | O_CLOEXEC);
    bool is_written = fd >= 0 && hvd_write_all(fd, (char *)&source.frame, bytes);
    if ((fd >= 0 && close(fd) != 0) || !is_written) {
        unlink(source.mailbox);
        source.has_ended = true;
    }
    source.is_in_mailbox = bytes != 0;
}

static bool have_all_fetched(const HvdJobStatus *job_status)
{
    for (int rank = 0; rank < source.ranks; rank++)
        if (source.fetched[rank] < source.frame.header.number && job_status->stages[rank] < HVD_ENDED)
            return false;
    return true;
}

static Channel *find_unserved(void)
{
    for (int i = 0; i < source.count; i++)
        if (source.channels[i].fd >= 0 && source.channels[i].written < source.frame_bytes)
            return &source.channels[i];
    return NULL;
}

static void write_on(void)
{
    for (Channel *channel; (channel = find_unserved());) {
        ssize_t count = write(channel->fd, (char *)&source.frame + channel->written,
                              source.frame_bytes - channel->written);
        if (count < 0 && (errno == EAGAIN || errno == EINTR))
            return;
        channel->written += count > 0 ? (size_t)count : 0;
        if (count < 0) {
            close(channel->fd);
            channel->fd = -1;
        }
    }
}

static void send_frame(HvdFrameKind kind, size_t length)
{
    source.frame.header = (HvdFrameHeader){source.frame.header.number + 1,
                                           hvd_digest(0, source.frame.data, length), kind, (uint32_t)length};
    source.frame_bytes = sizeof source.frame.header + length;
    if (*source.mailbox)
        fill_mailbox(source.frame_bytes);
    source.sent += length;
    for (int i = 0; i < source.count; i++)
        source.channels[i].written = 0;
    write_on();
}

static bool needs_input(void)
{
    return source.is_connected && !source.has_ended && !source.is_in_mailbox &&
           (source.kind == TERMINAL ? !source.is_offered : source.taken == source.sent);
}

struct pollfd hvd_source_event(void)
{
    const Channel *channel = find_unserved();
    return channel ? (struct pollfd){channel->fd, POLLOUT, 0}
                   : (struct pollfd){needs_input() ? STDIN_FILENO : -1, POLLIN, 0};
}

static bool has_input(void)
{
    return poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, 0) > 0;
}

static ssize_t peek(char data[HVD_FRAME_BYTES])
{
    if (source.kind == SOCKET)
        return recv(STDIN_FILENO, data, HVD_FRAME_BYTES, MSG_PEEK | MSG_DONTWAIT);
    if (source.kind != PIPE)
        return read(STDIN_FILENO, data, HVD_FRAME_BYTES);
    ssize_t count = tee(STDIN_FILENO, source.copy[1], HVD_FRAME_BYTES, SPLICE_F_NONBLOCK);
    return count > 0 ? read(source.copy[0], data, (size_t)count) : count;
}

static void pass_stream_on(void)
{
    ssize_t count = peek(source.frame.data);
    if (count < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    source.has_ended = count <= 0;
    send_frame(source.has_ended ? HVD_FRAME_END : HVD_FRAME_DATA, count > 0 ? (size_t)count : 0);
}

static void take(uint64_t taken)
{
    static char dropped[HVD_FRAME_BYTES];
    if (taken <= source.taken || taken > source.sent)
        return;
    if (source.kind != OTHER && has_input())
        (void)!read(STDIN_FILENO, dropped, (size_t)(taken - source.taken));
    source.taken = taken;
}

/* Whether this job is in the foreground. In the background it must leave the terminal alone. */
static bool has_terminal(void)
{
    pid_t group = tcgetpgrp(STDIN_FILENO);
    return group < 0 || group == getpgrp();
}

/* Reads up to the next Enter, because the keys after it may be meant for the shell. */
static size_t read_typed(char data[HVD_FRAME_BYTES])
{
    struct termios mode;
    bool has_lines = tcgetattr(STDIN_FILENO, &mode) != 0 || mode.c_lflag & ICANON;
    size_t length = 0;
    do {
        ssize_t count = read(STDIN_FILENO, data + length, has_lines ? HVD_FRAME_BYTES - 1 : 1);
        if (count <= 0)
            break;
        length += (size_t)count;
    } while (!has_lines && length < PIPE_BUF / 2 && !strchr("\r\n", data[length - 1]) && has_input());
    /* A line that was typed before the mode changed still ends with its carriage return. */
    if (!length || (has_lines && !strchr("\r\n", data[length - 1])))
        data[length++] = CEOF; /* the rank's terminal then ends the read as the real one did */
    return length;
}

static void follow_mode(void)
{
    struct termios now;
    if ((!source.mode && !source.has_changed_mode) || !has_terminal() || tcgetattr(STDIN_FILENO, &now) != 0)
        return;
    if (!source.has_changed_mode)
        source.before = now;
    struct termios wanted = source.before;
    if (source.mode & HVD_MODE_NO_LINES) {
        wanted.c_lflag &= ~(tcflag_t)ICANON;
        wanted.c_cc[VMIN] = 1;
        wanted.c_cc[VTIME] = 0;
    }
    wanted.c_lflag &= ~(tcflag_t)(source.mode & HVD_MODE_NO_ECHO ? ECHO : 0);
    wanted.c_iflag &= ~(tcflag_t)(source.mode & HVD_MODE_NO_NEWLINE ? ICRNL : 0);
    /* Compare with the actual mode, since a shell may have reset it after Ctrl-Z. */
    if (wanted.c_lflag != now.c_lflag || wanted.c_iflag != now.c_iflag)
        tcsetattr(STDIN_FILENO, TCSANOW, &wanted);
    source.has_changed_mode = source.mode != 0;
}

void hvd_source_advance(const HvdJobStatus *job_status)
{
    follow_mode();
    write_on();
    if (source.is_in_mailbox && have_all_fetched(job_status))
        fill_mailbox(0); /* it may have held a password */
    if (find_unserved() || source.is_in_mailbox)
        return;
    if (source.is_wanted && has_terminal()) {
        source.is_wanted = source.is_offered = false;
        if (has_input())
            send_frame(HVD_FRAME_DATA, read_typed(source.frame.data));
    } else if (needs_input() && has_input() && source.kind == TERMINAL) {
        source.is_offered = true;
        send_frame(HVD_FRAME_OFFER, 0);
    } else if (needs_input() && has_input()) {
        pass_stream_on();
    }
}

bool hvd_source_on_message(int rank, HvdControlMessageKind kind, const char *text)
{
    if (kind != HVD_MESSAGE_TAKEN && kind != HVD_MESSAGE_MODE && kind != HVD_MESSAGE_FETCHED)
        return false;
    uint64_t number = strtoull(text, NULL, 10);
    if (kind == HVD_MESSAGE_FETCHED) {
        if (source.fetched && rank >= 0 && rank < source.ranks)
            source.fetched[rank] = number;
    } else if (kind == HVD_MESSAGE_MODE)
        source.mode = (int)number;
    else if (source.kind == TERMINAL)
        source.is_wanted |= source.is_offered && number == source.sent;
    else
        take(number);
    return true;
}

void hvd_source_end(void)
{
    source.mode = 0;
    follow_mode();
    for (int i = 0; i < source.count; i++)
        if (source.channels[i].fd >= 0)
            close(source.channels[i].fd);
    source.count = 0;
    if (*source.mailbox)
        unlink(source.mailbox);
}
