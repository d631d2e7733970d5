/* A JSON reader that works in place. A parser library would be loaded into every preloaded process. */
#pragma once

#include <stddef.h>

/* Each takes the start of a value, or NULL, and returns NULL if its result is missing or malformed. */

const char *hvd_json_end(const char *value);
const char *hvd_json_member(const char *object, const char *name);
const char *hvd_json_first(const char *array);
const char *hvd_json_next(const char *item);

/* The text between a string's quotes, with its escapes as they are. */
const char *hvd_json_text(const char *string, size_t *length);
