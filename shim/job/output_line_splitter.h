/* Cuts a rank's output into lines, of which a progress bar gives only its last state. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct {
    void (*emit)(void *context, const char *line);
    void *context;
    char text[PIPE_BUF - 96]; /* with its label, one write that no other rank's can split */
    size_t used;
    bool redrawn; /* the line is such a bar */
} HvdLines;

void hvd_lines_feed(HvdLines *lines, const char *chunk, size_t count);
void hvd_lines_flush(HvdLines *lines);

/* The shim's own messages name their rank already. */
bool hvd_lines_need_label(const char *line);
