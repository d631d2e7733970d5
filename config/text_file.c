#include "config/text_file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char *tidy(char *text)
{
    char *out = text;
    for (const char *in = text; *in;) {
        if (!strncmp(in, "\xef\xbb\xbf", 3)) {
            in += 3;
        } else if (!strncmp(in, "\xc2\xa0", 2)) {
            in += 2;
            *out++ = ' ';
        } else if (*in == '\r') {
            in += in[1] == '\n' ? 2 : 1;
            *out++ = '\n';
        } else {
            *out++ = *in++;
        }
    }
    *out = '\0';
    return text;
}

char *hvd_text_read(int fd, const char **why)
{
    char *text = malloc(HVD_TEXT_MAX + 1);
    size_t size = 0;
    ssize_t count = -1;
    while (text && (count = TEMP_FAILURE_RETRY(read(fd, text + size, HVD_TEXT_MAX + 1 - size))) > 0)
        size += (size_t)count;
    if (size > HVD_TEXT_MAX) {
        *why = "it is larger than 1 MiB";
    } else if (count < 0) {
        *why = strerror(errno);
    } else if (memchr(text, '\0', size)) {
        *why = "it is in UTF-16, or not a text file; save it as UTF-8";
    } else {
        text[size] = '\0';
        return tidy(text);
    }
    free(text);
    return NULL;
}
