#include "launch/run/notes.h"
#include "launch/elastic/attempt.h"
#include "shim/base/variable.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/signalfd.h>
#include <unistd.h>

enum { MARK_MAX = 40, ESCAPE = '\035', LINE_END = '\037' };

const HvdCarrier hvd_carriers[HVD_CARRIERS] = {{SIGINT, SIGVTALRM}, {SIGTERM, SIGPROF}, {SIGHUP, SIGXFSZ},
                                               {SIGQUIT, SIGSYS},   {SIGUSR1, SIGUSR1}, {SIGUSR2, SIGUSR2}};

static size_t find_mark(char mark[MARK_MAX])
{
    const char *key = hvd_variable(HVD_NOTE_MARK_VARIABLE);
    return (size_t)snprintf(mark, MARK_MAX, "\036%.32s:", key ? key : "");
}

bool hvd_write_all(int fd, const char *text, size_t length)
{
    while (length) {
        ssize_t count = write(fd, text, length);
        if (count < 0 && errno == EAGAIN)
            poll(&(struct pollfd){fd, POLLOUT, 0}, 1, -1);
        else if (count < 0 && errno != EINTR)
            return false;
        text += count > 0 ? count : 0;
        length -= count > 0 ? (size_t)count : 0;
    }
    return true;
}

void hvd_note_send(int fd, int rank, HvdNoteKind kind, const char *text, size_t length)
{
    const char *end = text + length;
    do {
        char note[HVD_NOTE_MAX];
        size_t used = find_mark(note);
        used += (size_t)snprintf(note + used, sizeof note - used, "%d %c", rank, kind);
        for (; text < end && used + 3 < sizeof note; text++) {
            bool is_special = !*text || *text == ESCAPE || *text == LINE_END || *text == *note;
            if (is_special)
                note[used++] = ESCAPE;
            note[used++] = (char)(is_special ? *text + '@' : *text == '\n' ? LINE_END : *text);
        }
        note[used++] = '\n';
        hvd_write_all(fd, note, used);
    } while (text < end);
}

static size_t unescape(char *text)
{
    char *out = text;
    for (const char *in = text; *in; in++)
        *out++ = (char)(*in == ESCAPE && in[1] ? *++in - '@' : *in == LINE_END ? '\n' : *in);
    *out = '\0';
    return (size_t)(out - text);
}

/* Returns how much of the text it has used, which is nothing if that may be half a note. */
static size_t take(const HvdNoteReader *reader, char *text, size_t length, bool is_last)
{
    char mark[MARK_MAX], *rest = NULL, *end = memchr(text, '\n', MIN(length, HVD_NOTE_MAX));
    size_t marked = find_mark(mark);
    bool is_marked = !memcmp(text, mark, MIN(length, marked));
    if (is_marked && !end && length < HVD_NOTE_MAX && !is_last)
        return 0;
    if (is_marked && end) {
        *end = '\0';
        long rank = strtol(text + marked, &rest, 10);
        if (*rest == ' ' && rest[1])
            reader->note(reader->context, (int)rank, (HvdNoteKind)rest[1], rest + 2, unescape(rest + 2));
        return (size_t)(end + 1 - text);
    }
    const char *next = memchr(text + 1, *mark, length - 1);
    length = next ? (size_t)(next - text) : length;
    reader->other(reader->context, text, length);
    return length;
}

bool hvd_notes_read(HvdNoteReader *reader, int fd)
{
    ssize_t count = read(fd, reader->held + reader->used, sizeof reader->held - reader->used);
    if (count < 0 && errno == EINTR)
        return true;
    reader->used += count > 0 ? (size_t)count : 0;
    size_t done = 0;
    for (size_t taken = 1; taken && done < reader->used; done += taken)
        taken = take(reader, reader->held + done, reader->used - done, count <= 0);
    memmove(reader->held, reader->held + done, reader->used -= done);
    return count > 0;
}

int hvd_signals_take_over(bool only_orders)
{
    sigset_t blocked, watched;
    sigemptyset(&blocked);
    signal(SIGCHLD, SIG_DFL);
    sigaddset(&blocked, SIGCHLD);
    sigaddset(&blocked, SIGPIPE);
    if (only_orders)
        sigaddset(&blocked, HVD_SIGNAL_ORDER);
    watched = blocked;
    for (int i = 0; i < HVD_CARRIERS; i++) {
        struct sigaction action;
        if (sigaction(hvd_carriers[i].meant, NULL, &action) == 0 && action.sa_handler != SIG_IGN)
            sigaddset(&blocked, hvd_carriers[i].meant);
    }
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    return signalfd(-1, only_orders ? &watched : &blocked, SFD_CLOEXEC);
}
