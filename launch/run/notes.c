#include "launch/run/notes.h"
#include "shim/base/clock.h"
#include "shim/base/variable.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <unistd.h>

enum { MARK_MAX = 40, MILLISECONDS_FOR_DRAINING = 1000 };

const HvdCarrier hvd_carriers[HVD_CARRIERS] = {{SIGINT, SIGVTALRM}, {SIGTERM, SIGPROF}, {SIGHUP, SIGXFSZ},
                                               {SIGQUIT, SIGSYS},   {SIGUSR1, SIGUSR1}, {SIGUSR2, SIGUSR2}};

static size_t find_mark(char mark[MARK_MAX])
{
    const char *key = hvd_variable(HVD_NOTE_MARK_VARIABLE);
    return (size_t)snprintf(mark, MARK_MAX, "\036%.32s:", key ? key : "");
}

void hvd_note_send(int fd, int rank, HvdNoteKind kind, const char *text)
{
    char mark[MARK_MAX];
    find_mark(mark);
    /* A starter reads in pieces, and mixes those of all ranks. In an empty pipe, the note begins one. */
    for (int i = 0, unread = 0;
         fd == STDERR_FILENO && i < MILLISECONDS_FOR_DRAINING && ioctl(fd, FIONREAD, &unread) == 0 && unread;
         i++)
        nanosleep(&(struct timespec){0, HVD_MILLISECOND}, NULL);
    dprintf(fd, "%s%d %c%.*s\n", mark, rank, kind, HVD_LAST_LINE_MAX, text);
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
            reader->note(reader->context, (int)rank, (HvdNoteKind)rest[1], rest + 2);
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
