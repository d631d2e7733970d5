#include "config/spelling.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum { LONGEST = 63 };

static int fold(char c)
{
    if (c >= 'A' && c <= 'Z')
        return c - 'A' + 'a';
    return c == '-' || c == ' ' ? '_' : c;
}

bool hvd_spelling_equal(const char *a, const char *b)
{
    for (; *a && fold(*a) == fold(*b); a++)
        b++;
    return !*a && !*b;
}

/* The edit distance from a to b, where swapping two adjacent letters counts as one edit. */
static int distance(const char *a, int rows, const char *b, int columns)
{
    int cost[LONGEST + 1][LONGEST + 1] = {{0}};
    for (int i = 0; i <= rows; i++) {
        for (int j = 0; j <= columns; j++) {
            if (!i || !j) {
                cost[i][j] = i + j;
                continue;
            }
            int best = cost[i - 1][j - 1] + (fold(a[i - 1]) != fold(b[j - 1]));
            best = MIN(best, MIN(cost[i - 1][j], cost[i][j - 1]) + 1);
            if (i > 1 && j > 1 && fold(a[i - 1]) == fold(b[j - 2]) && fold(a[i - 2]) == fold(b[j - 1]))
                best = MIN(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = best;
        }
    }
    return cost[rows][columns];
}

bool hvd_spelling_consider(HvdSuggestion *suggestion, const char *candidate)
{
    const char *word = suggestion->word;
    int typed = (int)strnlen(word, LONGEST), wanted = (int)strnlen(candidate, LONGEST);
    int edits = distance(word, typed, candidate, wanted);
    bool contained = MIN(typed, wanted) >= 4 && (strcasestr(word, candidate) || strcasestr(candidate, word));
    if (edits > MAX(1, MIN(typed, wanted) / 3) && !contained)
        return false;
    if (suggestion->best[0] && edits >= suggestion->distance)
        return false;
    suggestion->distance = edits;
    snprintf(suggestion->best, sizeof suggestion->best, "%s", candidate);
    return true;
}
