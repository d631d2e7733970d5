#include "launch/base/argv.h"
#include "shim/base/log.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Appends an empty argument with room for `length` bytes, and returns it. */
static char *append(HvdArgv *args, size_t length)
{
    char **more = reallocarray(args->at, args->count + 2, sizeof *more), *word = calloc(length + 1, 1);
    if (!more || !word) {
        hvd_log(HVD_FATAL, "out of memory");
        exit(EXIT_FAILURE);
    }
    args->at = more;
    more[args->count++] = word;
    more[args->count] = NULL;
    return word;
}

void hvd_argv_add(HvdArgv *args, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    va_start(arguments, format);
    vsnprintf(append(args, length), length + 1, format, arguments);
    va_end(arguments);
}

bool hvd_argv_split(HvdArgv *args, const char *text)
{
    char quote = 0;
    while (*(text += strspn(text, " \t\n"))) {
        for (char *out = append(args, strlen(text)); *text && (quote || !strchr(" \t\n", *text)); text++) {
            if (*text == '\\' && text[1] && (!quote || (quote == '"' && strchr("\"\\$`", text[1]))))
                *out++ = *++text;
            else if (quote ? *text == quote : *text == '"' || *text == '\'')
                quote = (char)(quote ? 0 : *text);
            else
                *out++ = *text;
        }
    }
    return !quote;
}

void hvd_argv_add_wrapped(HvdArgv *args, const char *word)
{
    char *out = append(args, 3 * strlen(word) + 1);
    *out++ = '+';
    for (const unsigned char *c = (const unsigned char *)word; *c; c++)
        out += snprintf(out, 4, isalnum(*c) || strchr("-_./", *c) ? "%c" : "%%%02x", *c);
}

void hvd_argv_unwrap(char *word)
{
    const char *in = word + (*word == '+');
    while (*in) {
        bool escaped = *in == '%' && in[1] && in[2];
        *word++ = (char)(escaped ? strtol((char[]){in[1], in[2], '\0'}, NULL, 16) : *in);
        in += escaped ? 3 : 1;
    }
    *word = '\0';
}

void hvd_argv_add_quoted(HvdArgv *args, const char *word)
{
    char *out = append(args, 4 * strlen(word) + 2);
    *out++ = '\'';
    for (; *word; word++)
        out = stpcpy(out, *word == '\'' ? "'\\''" : (char[]){*word, '\0'});
    *out = '\'';
}
