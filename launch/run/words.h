/* Command lines, and the ways in which they travel unchanged. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* `at` ends with NULL. The words last as long as the process, which ends if memory does. */
typedef struct {
    char **at;
    size_t count;
} HvdWords;

__attribute__((format(printf, 2, 3))) void hvd_words_add(HvdWords *words, const char *format, ...);

/* Splits at spaces as a shell would, with quotes and backslashes, but expands nothing. False if a quote is
 * not closed. */
bool hvd_words_split(HvdWords *words, const char *text);

/* Adds a word in a form that no launcher or shell takes for its own syntax, and turns that back in place. */
void hvd_words_add_wrapped(HvdWords *words, const char *word);
void hvd_word_unwrap(char *word);

/* Adds a word as a shell needs it. */
void hvd_words_add_quoted(HvdWords *words, const char *word);
