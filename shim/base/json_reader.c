#include "shim/base/json_reader.h"

#include <stdbool.h>
#include <string.h>

enum { DEEPEST = 64 };

static const char *trimmed(const char *at)
{
    return at ? at + strspn(at, " \t\r\n") : NULL;
}

static const char *past(const char *at, char expected)
{
    at = trimmed(at);
    return at && *at == expected ? trimmed(at + 1) : NULL;
}

const char *hvd_json_text(const char *string, size_t *length)
{
    string = trimmed(string);
    if (!string || *string != '"')
        return NULL;
    const char *end = ++string;
    while (*end && *end != '"')
        end += *end == '\\' && end[1] ? 2 : 1;
    *length = (size_t)(end - string);
    return *end ? string : NULL;
}

static const char *past_string(const char *at)
{
    size_t length = 0;
    at = hvd_json_text(at, &length);
    return at ? at + length + 1 : NULL;
}

static const char *past_value(const char *at, int depth) /* NOLINT(misc-no-recursion) */
{
    at = trimmed(at);
    if (!at || depth > DEEPEST)
        return NULL;
    if (*at == '"')
        return past_string(at);
    if (*at != '{' && *at != '[') {
        size_t length = strspn(at, "+-.0123456789Eaeflnrstu");
        return length ? at + length : NULL;
    }
    char closing = *at == '{' ? '}' : ']';
    const char *end = past(at + 1, closing);
    for (at++; at && !end; at = past(at, ',')) {
        at = past_value(closing == '}' ? past(past_string(at), ':') : at, depth + 1);
        end = past(at, closing);
    }
    return end;
}

const char *hvd_json_end(const char *value)
{
    return trimmed(past_value(value, 0));
}

const char *hvd_json_member(const char *object, const char *name)
{
    for (const char *at = past(object, '{'); at; at = past(hvd_json_end(at), ',')) {
        size_t length = 0;
        const char *key = hvd_json_text(at, &length);
        at = past(past_string(at), ':');
        if (key && length == strlen(name) && !memcmp(key, name, length))
            return at;
    }
    return NULL;
}

const char *hvd_json_first(const char *array)
{
    const char *at = past(array, '[');
    return hvd_json_end(at) ? at : NULL;
}

const char *hvd_json_next(const char *item)
{
    return past(hvd_json_end(item), ',');
}
