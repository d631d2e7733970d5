/* Reading a UTF-8 file as editors save it. */
#pragma once

enum { HVD_TEXT_MAX = 1 << 20 };

/* Returns text with '\n' line ends and no byte-order mark, for the caller to free, or NULL and the reason.
 * No-break spaces become plain ones. */
char *hvd_text_read(int fd, const char **why);
