/* Splits a rank's output into lines. Only the last state of a progress bar is kept. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct {
    void (*emit)(void *context, const char *line);
    void *context;
    char text[PIPE_BUF - 96]; /* fits one atomic pipe write, together with its label */
    size_t used;
    bool redrawn; /* the current line is a progress bar */
} HvdLines;

void hvd_lines_feed(HvdLines *lines, const char *chunk, size_t count);
void hvd_lines_flush(HvdLines *lines);

/* False for the shim's own messages, which already name their rank. */
bool hvd_lines_need_label(const char *line);
