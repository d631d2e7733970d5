/* The agent's side of standard input. A thread spools frames to a file as they arrive, so a rank that reads
 * less than the others blocks nobody. It delivers them one by one, so all ranks read the same pieces. */
#include "launch/agent/rank_agent.h"
#include "launch/base/process_tree.h"
#include "launch/protocol/control_messages.h"
#include "launch/protocol/stdin_frames.h"
#include "shim/base/digest.h"
#include "shim/base/env.h"
#include "shim/base/log.h"
#include "shim/base/thread.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <termios.h>
#include <unistd.h>

/* In milliseconds. Pauses start short and grow, so a key arrives at once and idle polling costs little. */
enum { LONGEST_PAUSE = 250, PAUSE_FOR_MODES = 20, PAUSE_AFTER_FAILURE = 2000 };

static struct {
    int rank, messages;
    bool is_open, is_terminal;
    int ours, theirs; /* the two ends of the rank's input */
    struct stat identity;
    const char *mailbox; /* NULL if the frames come on standard input */
    uint64_t fetched;
    int spool;
    off_t spooled, unspooled;
    HvdFrame frame;
    bool has_frame, has_ended;
    size_t handed;          /* the bytes of this frame that were delivered */
    _Atomic uint64_t given; /* the bytes of all frames that were delivered */
    int mode, pause;
    char failure[PATH_MAX + 128]; /* why no more input will come */
} sink = {.spool = -1};

static bool open_terminal(void)
{
    struct winsize size;
    sink.ours = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
    if (sink.ours < 0 || unlockpt(sink.ours) != 0)
        return false;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0)
        ioctl(sink.ours, TIOCSWINSZ, &size);
    return (sink.theirs = open(ptsname(sink.ours), O_RDWR | O_NOCTTY | O_CLOEXEC)) >= 0;
}

/* A pipe of one page has room only when it is empty, which shows how far the rank has read. */
static bool open_pipe(void)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return false;
    sink.theirs = ends[0];
    sink.ours = ends[1];
    return fcntl(sink.ours, F_SETPIPE_SZ, PIPE_BUF) >= 0;
}

int hvd_sink_open(int rank, int messages)
{
    if (!hvd_input_has_frames() || !hvd_input_reaches(rank))
        return STDIN_FILENO;
    sink.rank = rank;
    sink.messages = messages;
    sink.mailbox = hvd_env(HVD_MAILBOX_VARIABLE);
    sink.is_terminal = hvd_input_is_terminal();
    sink.is_open = (sink.is_terminal ? open_terminal() : open_pipe()) &&
                   fcntl(sink.ours, F_SETFL, O_NONBLOCK) == 0 && fstat(sink.theirs, &sink.identity) == 0;
    if (!sink.is_open)
        hvd_log(HVD_FATAL, "cannot give rank %d its standard input: %s", rank, strerror(errno));
    return sink.is_open ? sink.theirs : -1;
}

static void send_number(HvdControlMessageKind kind, uint64_t number)
{
    char text[24];
    hvd_message_send(sink.messages, sink.rank, kind, text,
                     (size_t)snprintf(text, sizeof text, "%" PRIu64, number));
}

static const char *spool_folder(void)
{
    const char *folder = hvd_env("TMPDIR");
    return folder && access(folder, W_OK) == 0 ? folder : "/tmp";
}

/* Typed input is spooled in memory, because it is small and may be a password. */
static int open_spool(void)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/hvdshim-XXXXXX", spool_folder());
    int fd = sink.is_terminal ? memfd_create("typed", MFD_CLOEXEC) : mkostemp(path, O_CLOEXEC);
    if (fd >= 0 && !sink.is_terminal)
        unlink(path);
    return fd;
}

/* Spools data. After a failure it drops the data, so that the other ranks still get their frames. */
static void keep(const void *data, size_t bytes)
{
    sink.pause = 0;
    if (*sink.failure)
        return;
    if (sink.spool < 0)
        sink.spool = open_spool();
    if (sink.spool >= 0 && lseek(sink.spool, sink.spooled, SEEK_SET) >= 0 &&
        hvd_write_all(sink.spool, data, bytes))
        sink.spooled += (off_t)bytes;
    else
        snprintf(sink.failure, sizeof sink.failure,
                 "which cannot be kept in %s: %s; set TMPDIR to another folder", spool_folder(),
                 strerror(errno));
}

/* `receive` and `fetch` return whether more frames may come. */
static bool receive(void)
{
    char chunk[HVD_FRAME_BYTES];
    ssize_t count = read(STDIN_FILENO, chunk, sizeof chunk);
    if (count > 0)
        keep(chunk, (size_t)count);
    return count != 0;
}

static bool fetch(void)
{
    static HvdFrame frame;
    const HvdFrameHeader *header = &frame.header;
    int fd = open(sink.mailbox, O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        snprintf(
            sink.failure, sizeof sink.failure,
            "which reaches other hosts through %s: %s; set journal_dir in [files] to a folder that all hosts "
            "share",
            sink.mailbox, strerror(errno));
        send_number(HVD_MESSAGE_FETCHED, UINT64_MAX);
        return false;
    }
    ssize_t count = read(fd, &frame, sizeof frame);
    close(fd);
    if (count >= (ssize_t)sizeof *header && header->number == sink.fetched + 1 &&
        (size_t)count == sizeof *header + header->length &&
        header->digest == hvd_digest(0, frame.data, header->length)) {
        keep(&frame, (size_t)count);
        send_number(HVD_MESSAGE_FETCHED, ++sink.fetched);
    }
    return true;
}

static bool unspool(void)
{
    HvdFrameHeader *header = &sink.frame.header;
    off_t data_at = sink.unspooled + (off_t)sizeof *header;
    if (data_at > sink.spooled || pread(sink.spool, header, sizeof *header, sink.unspooled) != sizeof *header)
        return false;
    if (data_at + header->length > sink.spooled ||
        pread(sink.spool, sink.frame.data, header->length, data_at) != header->length)
        return false;
    sink.unspooled = data_at + header->length;
    if (sink.unspooled == sink.spooled)
        sink.spooled = sink.unspooled = 0;
    else
        fallocate(sink.spool, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, sink.unspooled);
    sink.handed = 0;
    return true;
}

static bool is_ready(int fd, short event)
{
    return poll(&(struct pollfd){fd, event, 0}, 1, 0) > 0;
}

static bool is_awaited(void)
{
    return !is_ready(sink.theirs, POLLIN) && hvd_process_tree_awaits(&sink.identity);
}

static bool hand_on(void)
{
    ssize_t count = write(sink.ours, sink.frame.data + sink.handed,
                          MIN(PIPE_BUF, sink.frame.header.length - sink.handed));
    sink.handed += count > 0 ? (size_t)count : 0;
    sink.given += count > 0 ? (size_t)count : 0;
    return count > 0;
}

/* Both `serve` functions return whether the frame is finished. A terminal gets keys only while the rank is
 * waiting for them, because their effect depends on the mode that the rank has set by then. */
static bool serve_terminal(void)
{
    if (sink.frame.header.kind == HVD_FRAME_DATA)
        return (sink.handed || is_awaited()) && hand_on() && sink.handed == sink.frame.header.length;
    if (sink.spooled) /* another rank has taken the offer */
        return true;
    if (!is_awaited())
        return false;
    send_number(HVD_MESSAGE_TAKEN, sink.given);
    return true;
}

static bool serve_pipe(void)
{
    if (sink.frame.header.kind == HVD_FRAME_END) {
        close(sink.ours);
        return sink.has_ended = true;
    }
    while (is_ready(sink.ours, POLLOUT)) {
        if (sink.handed == sink.frame.header.length) {
            send_number(HVD_MESSAGE_TAKEN, sink.given);
            return true;
        }
        if (!hand_on())
            break;
    }
    return false;
}

static void report_mode(void)
{
    char echo[PIPE_BUF];
    while (read(sink.ours, echo, sizeof echo) > 0) /* the real terminal has echoed it already */
        continue;
    struct termios now;
    if (tcgetattr(sink.theirs, &now) != 0)
        return;
    int mode = (now.c_lflag & ICANON ? 0 : HVD_MODE_NO_LINES) | (now.c_lflag & ECHO ? 0 : HVD_MODE_NO_ECHO) |
               (now.c_iflag & ICRNL ? 0 : HVD_MODE_NO_NEWLINE);
    if (mode != sink.mode && !sink.rank)
        send_number(HVD_MESSAGE_MODE, (uint64_t)mode);
    sink.mode = mode;
}

static int find_pause(void)
{
    bool has_to_look = (sink.is_terminal && sink.has_frame) || *sink.failure || sink.mailbox;
    /* Poll often while rank 0 may change its mode, or while a rank reads single keys. */
    bool is_alert = sink.is_terminal && (sink.mode & HVD_MODE_NO_LINES || (!sink.rank && !sink.has_frame));
    int longest = is_alert ? PAUSE_FOR_MODES : *sink.failure ? PAUSE_AFTER_FAILURE : LONGEST_PAUSE;
    sink.pause = MIN(longest, sink.pause + 1 + sink.pause / 4);
    return has_to_look ? sink.pause : is_alert ? longest : -1;
}

static void *relay(void *context)
{
    (void)context;
    for (bool expects_more = true; !sink.has_ended;) {
        struct pollfd waits[] = {{expects_more && !sink.mailbox ? STDIN_FILENO : -1, POLLIN, 0},
                                 {sink.has_frame && !sink.is_terminal ? sink.ours : -1, POLLOUT, 0}};
        poll(waits, 2, find_pause());
        if (expects_more && (sink.mailbox || waits[0].revents))
            expects_more = sink.mailbox ? fetch() : receive();
        if (sink.is_terminal)
            report_mode();
        while (!sink.has_ended && (sink.has_frame || (sink.has_frame = unspool())) &&
               (sink.is_terminal ? serve_terminal() : serve_pipe()))
            sink.has_frame = false;
        /* Lost input must not look like an end of file. So kill the rank, but only if it tries to read. */
        if (*sink.failure && !sink.has_ended && !sink.has_frame && is_awaited()) {
            hvd_log(HVD_FATAL, "rank %d reads standard input, %s", sink.rank, sink.failure);
            hvd_process_tree_signal(SIGKILL, true);
            break;
        }
    }
    return NULL;
}

void hvd_sink_start(void)
{
    pthread_t thread;
    if (sink.is_open && hvd_thread_start(&thread, relay, NULL) != 0) {
        hvd_log(HVD_FATAL, "cannot start a thread for the input of rank %d", sink.rank);
        _exit(EXIT_FAILURE);
    }
}

void hvd_sink_finish(bool is_orphan)
{
    if (is_orphan && sink.mailbox)
        unlink(sink.mailbox);
    uint64_t given = sink.given;
    int unread = 0;
    if (sink.is_open && !sink.is_terminal && ioctl(sink.theirs, FIONREAD, &unread) == 0 &&
        given > (uint64_t)unread)
        send_number(HVD_MESSAGE_TAKEN, given - (uint64_t)unread);
}
