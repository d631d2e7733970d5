#include "launch/run/words.h"
#include "shim/base/log.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Returns a new word with room for that many bytes. */
static char *append(HvdWords *words, size_t length)
{
    char **more = reallocarray(words->at, words->count + 2, sizeof *more), *word = calloc(length + 1, 1);
    if (!more || !word) {
        hvd_log(HVD_FATAL, "out of memory");
        exit(EXIT_FAILURE);
    }
    words->at = more;
    more[words->count++] = word;
    more[words->count] = NULL;
    return word;
}

void hvd_words_add(HvdWords *words, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    va_start(arguments, format);
    vsnprintf(append(words, length), length + 1, format, arguments);
    va_end(arguments);
}

bool hvd_words_split(HvdWords *words, const char *text)
{
    char quote = 0;
    while (*(text += strspn(text, " \t\n"))) {
        for (char *out = append(words, strlen(text)); *text && (quote || !strchr(" \t\n", *text)); text++) {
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

void hvd_words_add_wrapped(HvdWords *words, const char *word)
{
    char *out = append(words, 3 * strlen(word) + 1);
    *out++ = '+';
    for (const unsigned char *c = (const unsigned char *)word; *c; c++)
        out += snprintf(out, 4, isalnum(*c) || strchr("-_./", *c) ? "%c" : "%%%02x", *c);
}

void hvd_word_unwrap(char *word)
{
    const char *in = word + (*word == '+');
    while (*in) {
        bool escaped = *in == '%' && in[1] && in[2];
        *word++ = (char)(escaped ? strtol((char[]){in[1], in[2], '\0'}, NULL, 16) : *in);
        in += escaped ? 3 : 1;
    }
    *word = '\0';
}

void hvd_words_add_quoted(HvdWords *words, const char *word)
{
    char *out = append(words, 4 * strlen(word) + 2);
    *out++ = '\'';
    for (; *word; word++)
        out = stpcpy(out, *word == '\'' ? "'\\''" : (char[]){*word, '\0'});
    *out = '\'';
}
