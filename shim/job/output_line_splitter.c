#include "shim/job/output_line_splitter.h"

#include <string.h>

void hvd_lines_flush(HvdLines *lines)
{
    lines->text[lines->used] = '\0';
    if (lines->used)
        lines->emit(lines->context, lines->text);
    lines->used = 0;
    lines->redrawn = false;
}

void hvd_lines_feed(HvdLines *lines, const char *chunk, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (chunk[i] == '\n' || lines->used == sizeof lines->text - 1)
            hvd_lines_flush(lines);
        if (chunk[i] == '\r' && (i + 1 == count || chunk[i + 1] != '\n')) {
            lines->used = 0;
            lines->redrawn = true;
        } else if (chunk[i] != '\n' && chunk[i] != '\r') {
            lines->text[lines->used++] = chunk[i];
        }
        /* An error message may follow a progress bar on the same line, and must not be dropped. */
        if (lines->redrawn && chunk[i] == ':' &&
            (memmem(lines->text, lines->used, "hvdshim:", 8) ||
             memmem(lines->text, lines->used, "Error:", 6)))
            lines->redrawn = false;
    }
}

bool hvd_lines_need_label(const char *line)
{
    return !strstr(line, "hvdshim: ");
}
