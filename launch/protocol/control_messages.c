#include "launch/protocol/control_messages.h"
#include "launch/base/commands.h"
#include "shim/base/env.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum { MARK_MAX = 40, ESCAPE = '\035', LINE_END = '\037' };

static size_t find_mark(char mark[MARK_MAX])
{
    const char *key = hvd_env(HVD_MESSAGE_MARK_VARIABLE);
    return (size_t)snprintf(mark, MARK_MAX, "\036%.32s:", key ? key : "");
}

void hvd_message_send(int fd, int rank, HvdControlMessageKind kind, const char *text, size_t length)
{
    const char *end = text + length;
    do {
        char line[HVD_MESSAGE_MAX];
        size_t used = find_mark(line);
        used += (size_t)snprintf(line + used, sizeof line - used, "%d %c", rank, kind);
        for (; text < end && used + 3 < sizeof line; text++) {
            bool is_special = !*text || *text == ESCAPE || *text == LINE_END || *text == *line;
            if (is_special)
                line[used++] = ESCAPE;
            line[used++] = (char)(is_special ? *text + '@' : *text == '\n' ? LINE_END : *text);
        }
        line[used++] = '\n';
        hvd_write_all(fd, line, used);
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

/* Handles one message, or the text before the next. Returns the bytes used: 0 for an incomplete message. */
static size_t take(const HvdControlMessageReader *reader, char *text, size_t length, bool is_last)
{
    char mark[MARK_MAX], *rest = NULL, *end = memchr(text, '\n', MIN(length, HVD_MESSAGE_MAX));
    size_t marked = find_mark(mark);
    bool is_marked = !memcmp(text, mark, MIN(length, marked));
    if (is_marked && !end && length < HVD_MESSAGE_MAX && !is_last)
        return 0;
    if (is_marked && end) {
        *end = '\0';
        long rank = strtol(text + marked, &rest, 10);
        if (*rest == ' ' && rest[1])
            reader->on_message(reader->context, (int)rank, (HvdControlMessageKind)rest[1], rest + 2,
                               unescape(rest + 2));
        return (size_t)(end + 1 - text);
    }
    const char *next = memchr(text + 1, *mark, length - 1);
    length = next ? (size_t)(next - text) : length;
    reader->on_text(reader->context, text, length);
    return length;
}

bool hvd_messages_read(HvdControlMessageReader *reader, int fd)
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
