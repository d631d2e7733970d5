/* Each stream has its own thread, so that a stalled reader blocks only that stream. */
#include "launch/agent/rank_output.h"
#include "launch/agent/rank_agent.h"
#include "launch/protocol/stdin_frames.h"
#include "shim/base/clock.h"
#include "shim/base/env.h"
#include "shim/base/log.h"
#include "shim/base/thread.h"
#include "shim/job/control_page.h"
#include "shim/job/output_line_splitter.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <termios.h>
#include <unistd.h>

/* An unfinished line, such as a prompt, is shown after a short wait. Reads after the rank's end are limited,
 * because a daemon of the program may write for ever. */
enum { MILLISECONDS_FOR_A_LINE = 200, LAST_READS = 64, LABEL_MAX = 80 };

/* A destination for output. It writes whole lines where it can, so that ranks' lines do not mix. */
typedef struct {
    int fd; /* -1: nowhere */
    bool tags, times, in_line;
    char held[PIPE_BUF - LABEL_MAX]; /* leaves room for a control message's header in one write */
    size_t used, whole;              /* the bytes held, and how many of them are complete lines */
} Sink;

typedef struct {
    Sink screen, file;
    HvdLines lines;
    char last_lines[HVD_LAST_LINES][HVD_LAST_LINE_MAX];
    size_t line_count;
    pthread_t thread;
    int from;
    bool is_hushed; /* the screen gets only finished lines, through `lines` */
    _Atomic bool is_running;
} Stream;

static Stream streams[2];
static int rank, ending;
static bool is_supervised;
static _Atomic bool has_failed;
static _Atomic uint64_t relayed;

static void drain(Sink *sink, size_t length)
{
    if (is_supervised && sink->fd == STDOUT_FILENO) {
        if (length)
            hvd_message_send(STDERR_FILENO, rank, HVD_MESSAGE_OUTPUT, sink->held, length);
    } else if (sink->fd >= 0 && !hvd_write_all(sink->fd, sink->held, length)) {
        if (errno != EPIPE && errno != EIO) {
            hvd_log(HVD_ERROR, "cannot write the output of rank %d: %s", rank, strerror(errno));
            has_failed = true;
        }
        sink->fd = -1;
    }
    memmove(sink->held, sink->held + length, sink->used -= length);
    sink->whole = 0;
}

static void label(Sink *sink, bool tags)
{
    char *at = sink->held + sink->used;
    *at = '\0';
    if (sink->times)
        hvd_log_format_time(at, LABEL_MAX / 2);
    if (tags)
        snprintf(at + strlen(at), LABEL_MAX / 2, "[rank %d] ", rank);
    sink->used += strlen(at);
}

static void put(Sink *sink, const char *text, size_t length, bool tags)
{
    for (size_t i = 0; sink->fd >= 0 && i < length; i++) {
        while (sink->used + LABEL_MAX >= sizeof sink->held)
            drain(sink, sink->whole ? sink->whole : sink->used);
        bool after_return = i && text[i - 1] == '\r' && text[i] == '\n';
        if (!sink->in_line && !after_return && text[i] != '\r')
            label(sink, tags);
        sink->held[sink->used++] = text[i];
        sink->in_line = text[i] != '\n' && text[i] != '\r';
        sink->whole = sink->in_line ? sink->whole : sink->used;
    }
    drain(sink, sink->tags ? sink->whole : sink->used);
}

static void on_line(void *context, const char *line)
{
    Stream *stream = context;
    snprintf(stream->last_lines[stream->line_count++ % HVD_LAST_LINES], HVD_LAST_LINE_MAX, "%s", line);
    if (!stream->is_hushed || stream->lines.redrawn)
        return;
    char whole[PIPE_BUF];
    put(&stream->screen, whole, (size_t)snprintf(whole, sizeof whole, "%s\n", line),
        hvd_lines_need_label(line));
}

static void *relay(void *context)
{
    Stream *stream = context;
    Sink *screen = &stream->screen;
    /* Once nobody reads, stop, so the rank gets SIGPIPE. Not under mpirun: the rank may still be saving. */
    bool needs_reader = screen->fd >= 0 && !is_supervised;
    struct pollfd waits[] = {{stream->from, POLLIN, 0}, {ending, POLLIN, 0}};
    for (int reads = 0; reads < LAST_READS && (!needs_reader || screen->fd >= 0);
         reads += waits[1].revents != 0) {
        if (poll(waits, 2, screen->used ? MILLISECONDS_FOR_A_LINE : -1) == 0) {
            drain(screen, screen->used);
            continue;
        }
        char chunk[16384];
        ssize_t count = read(stream->from, chunk, sizeof chunk);
        if (count <= 0 && (count == 0 || errno != EAGAIN || waits[1].revents))
            break;
        size_t length = count > 0 ? (size_t)count : 0;
        atomic_fetch_add(&relayed, length);
        put(&stream->file, chunk, length, false);
        hvd_lines_feed(&stream->lines, chunk, length);
        if (!stream->is_hushed)
            put(screen, chunk, length, screen->tags);
    }
    hvd_lines_flush(&stream->lines);
    put(screen, "\n", screen->tags && screen->in_line, false);
    close(stream->from);
    stream->is_running = false;
    return NULL;
}

void hvd_output_resize(void)
{
    struct winsize size;
    for (int i = 0; i < 2; i++)
        if (ioctl(STDOUT_FILENO + i, TIOCGWINSZ, &size) == 0)
            ioctl(streams[i].from, TIOCSWINSZ, &size);
}

/* A rank that would have written to a terminal gets a pseudoterminal, so it buffers and draws as usual. */
static bool open_channel(bool as_terminal, int *ours, int *theirs)
{
    struct termios mode;
    int ends[2] = {as_terminal ? posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC) : -1, -1};
    if (ends[0] >= 0 && unlockpt(ends[0]) == 0)
        ends[1] = open(ptsname(ends[0]), O_RDWR | O_NOCTTY | O_CLOEXEC);
    if (ends[1] >= 0 && tcgetattr(ends[1], &mode) == 0) {
        mode.c_oflag &= ~(tcflag_t)OPOST;
        tcsetattr(ends[1], TCSANOW, &mode);
    } else if (pipe2(ends, O_CLOEXEC) != 0) {
        hvd_log(HVD_FATAL, "cannot take the output of rank %d: %s", rank, strerror(errno));
        return false;
    }
    *ours = ends[0];
    *theirs = ends[1];
    return fcntl(*ours, F_SETFL, O_NONBLOCK) == 0;
}

/* Opens the rank's file for one stream, in horovodrun's layout: FOLDER/rank.N/stdout. */
static int open_file(const char *folder, int size, const char *name)
{
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%s/rank.%0*d/%s", folder, snprintf(NULL, 0, "%d", size - 1), rank, name);
    hvd_make_parents(path);
    int flags = hvd_env_number(HVD_RESTARTS_VARIABLE) > 0 ? O_APPEND : O_TRUNC;
    int fd = open(path, O_WRONLY | O_CREAT | flags | O_CLOEXEC, 0666);
    if (fd < 0)
        hvd_log(HVD_FATAL, "cannot write %s: %s; set output_dir in [launch] to another folder", path,
                strerror(errno));
    return fd;
}

static bool lead_to_one_place(void)
{
    struct stat out, error;
    return fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &error) == 0 &&
           out.st_dev == error.st_dev && out.st_ino == error.st_ino;
}

bool hvd_output_open(HvdIdentity job, int ends[2])
{
    const char *style = hvd_env(HVD_OUTPUT_STYLE_VARIABLE), *folder = hvd_env(HVD_OUTPUT_FOLDER_VARIABLE);
    style = style ? style : "";
    rank = job.rank;
    is_supervised = hvd_env(HVD_SUPERVISED_VARIABLE);
    bool is_hushed = rank && strchr(style, HVD_STYLE_RANK_0_SPEAKS), times = strchr(style, HVD_STYLE_TIMES);
    ending = eventfd(0, EFD_CLOEXEC);
    for (int i = 0; i < 2; i++) {
        Stream *stream = &streams[i];
        stream->screen =
            (Sink){is_hushed && !i ? -1 : STDOUT_FILENO + i, strchr(style, HVD_STYLE_TAGS), .times = times};
        stream->file =
            (Sink){folder ? open_file(folder, job.size, i ? "stderr" : "stdout") : -1, .times = times};
        stream->lines = (HvdLines){on_line, stream, .used = 0};
        stream->is_hushed = is_hushed;
        stream->from = -1;
        if (folder && stream->file.fd < 0)
            return false;
        /* readline edits a line only if it can draw it, and every rank must interpret the keys alike. */
        bool may_draw = !is_hushed || (!i && hvd_input_is_terminal());
        if (i && !is_hushed && !folder && lead_to_one_place()) /* one channel keeps both in order */
            ends[1] = fcntl(ends[0], F_DUPFD_CLOEXEC, 0);
        else if (!open_channel(may_draw && isatty(STDOUT_FILENO + i), &stream->from, &ends[i]))
            return false;
    }
    hvd_output_resize();
    return true;
}

void hvd_output_start(const int ends[2])
{
    for (int i = 0; i < 2; i++) {
        close(ends[i]);
        streams[i].is_running = streams[i].from >= 0;
        if (streams[i].is_running && hvd_thread_start(&streams[i].thread, relay, &streams[i]) != 0) {
            hvd_log(HVD_FATAL, "cannot start a thread for the output of rank %d", rank);
            _exit(EXIT_FAILURE);
        }
    }
}

bool hvd_output_finish(int64_t deadline)
{
    eventfd_write(ending, 1);
    while ((streams[0].is_running || streams[1].is_running) && hvd_now() < deadline)
        nanosleep(&(struct timespec){0, 100 * HVD_MICROSECOND}, NULL);
    return !streams[0].is_running && !streams[1].is_running;
}

uint64_t hvd_output_bytes(void)
{
    return atomic_load(&relayed);
}

bool hvd_output_has_failed(void)
{
    return has_failed;
}

void hvd_output_send_last_lines(int fd)
{
    const Stream *stream = &streams[streams[1].line_count > 0];
    size_t count = stream->line_count;
    for (size_t i = count < HVD_LAST_LINES ? 0 : count - HVD_LAST_LINES; i < count; i++) {
        const char *line = stream->last_lines[i % HVD_LAST_LINES];
        hvd_message_send(fd, rank, HVD_MESSAGE_LINE, line, strlen(line));
    }
}
