/* inih's limits on line length, indentation and comments differ between builds, and only Debian's can be
 * changed at run time. So it is fed lines that every build reads alike, and a value is taken from the whole
 * line, of which inih may have seen only the start. */
#include "config/reader.h"

#include <ini.h>
#include <stdbool.h>
#include <string.h>

typedef struct {
    const HvdIniEvents *events;
    char *rest, *line;
    int number;
    bool expects_entry;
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

static void check_section(const Reader *reader)
{
    const char *close = strchr(reader->line, ']');
    if (!close)
        fail(reader, "this section name has no closing \"]\"");
    else if (!only_comment(close + 1))
        fail(reader, "text after a section name; put each \"key = value\" on a line of its own");
}

static char *next_line(char *buffer, int size, void *stream)
{
    Reader *reader = stream;
    /* inih returns only its first bad line, so every line that it skipped is reported from here. */
    if (reader->expects_entry)
        fail(reader, "expected \"key = value\" or \"[section]\"; a comment starts with \"#\" or \";\"");
    reader->expects_entry = false;
    char *line = strsep(&reader->rest, "\n");
    if (!line)
        return NULL;
    reader->number++;
    reader->line = trim(line);
    if (only_comment(reader->line))
        reader->line[0] = '\0';
    else if (reader->line[0] == '[')
        check_section(reader);
    else
        reader->expects_entry = true;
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
        return 1;
    reader->expects_entry = false;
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
    if (ini_parse_stream(next_line, &reader, on_entry, &reader) < 0)
        fail(&reader, "out of memory");
}
