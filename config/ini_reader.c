/* inih parses the sections and keys. Its rules for long lines, indentation and inline comments are fixed when
 * it is built, and it knows no quotes. So it gets each line unindented and cut to its buffer, and a value is
 * taken from the whole line. */
#include "config/ini_reader.h"

#include <ini.h>
#include <stdbool.h>
#include <string.h>

typedef struct {
    const HvdIniEvents *events;
    char *rest, *line;
    int number;
} Reader;

static char *trim(char *text)
{
    text += strspn(text, " \t\f\v");
    size_t length = strlen(text);
    while (length && strchr(" \t\f\v", text[length - 1]))
        text[--length] = '\0';
    return text;
}

static bool only_comment(const char *text)
{
    text += strspn(text, " \t");
    return !*text || *text == ';' || *text == '#';
}

static void fail(const Reader *reader, const char *message)
{
    reader->events->error(reader->events->context, reader->number, message);
}

static char *next_line(char *buffer, int size, void *stream)
{
    Reader *reader = stream;
    char *line = strsep(&reader->rest, "\n");
    if (!line)
        return NULL;
    reader->number++;
    reader->line = trim(line);
    const char *close = *reader->line == '[' ? strchr(reader->line, ']') : NULL;
    if (close && !only_comment(close + 1)) /* inih would silently drop that text */
        fail(reader, "text after a section name; put each \"key = value\" on a line of its own");
    if (*reader->line == '[' &&
        !close) /* inih says so last, after its keys have gone to the previous section */
        fail(reader, "this section name has no closing \"]\"");
    snprintf(buffer, (size_t)size, "%.*s\n", size - 3, reader->line);
    return buffer;
}

static char *bare_value(const Reader *reader, char *value)
{
    static const char *const quotes[][2] = {
        {"\"", "\""}, {"'", "'"}, {"\xe2\x80\x9c", "\xe2\x80\x9d"}, {"\xe2\x80\x98", "\xe2\x80\x99"}};
    char *start = trim(value);
    for (size_t i = 0; i < sizeof quotes / sizeof *quotes; i++) {
        size_t width = strlen(quotes[i][0]);
        if (strncmp(start, quotes[i][0], width) != 0)
            continue;
        char *close = strstr(start + width, quotes[i][1]);
        if (!close || !only_comment(close + width)) {
            fail(reader, close ? "text after the closing quote" : "this value has no closing quote");
            return NULL;
        }
        *close = '\0';
        return start + width;
    }
    for (char *c = start; *c; c++) {
        if ((*c == ';' || *c == '#') && (c[-1] == ' ' || c[-1] == '\t')) {
            *c = '\0';
            break;
        }
    }
    return trim(start);
}

static int on_entry(void *user, const char *section, const char *name, const char *value)
{
    Reader *reader = user;
    if (!name || !value)
        return !name; /* some builds also report sections, and keys without a value */
    char heading[64];
    snprintf(heading, sizeof heading, "%s", section);
    value = bare_value(reader, reader->line + strcspn(reader->line, "=:") + 1);
    if (value)
        reader->events->entry(reader->events->context, reader->number, trim(heading), name, value);
    return 1;
}

void hvd_ini_parse(char *text, const HvdIniEvents *events)
{
    Reader reader = {.events = events, .rest = text};
    int first_bad = ini_parse_stream(next_line, &reader, on_entry, &reader);
    if (first_bad)
        events->error(
            events->context, first_bad,
            first_bad < 0
                ? "out of memory"
                : "expected \"key = value\" or \"[section]\"; a comment starts with \"#\" or \";\"");
}
