/* Comparing names as people type them: in any letter case, with '-' or ' ' for '_', whatever the locale. */
#pragma once

#include <stdbool.h>

bool hvd_spelling_equal(const char *a, const char *b);

/* The best candidate so far for a word that matched nothing. Start with {.word = ...}. */
typedef struct {
    const char *word;
    int distance;
    char best[64]; /* empty while nothing is near enough to suggest */
} HvdSuggestion;

/* Returns true if the candidate is the new best. */
bool hvd_spelling_consider(HvdSuggestion *suggestion, const char *candidate);
