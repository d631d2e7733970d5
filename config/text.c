#include "config/text.h"

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static ssize_t read_all(int fd, unsigned char *bytes, size_t capacity)
{
    size_t size = 0;
    while (size < capacity) {
        ssize_t got = read(fd, bytes + size, capacity - size);
        if (got == 0)
            break;
        if (got < 0 && errno != EINTR)
            return -1;
        size += got > 0 ? (size_t)got : 0;
    }
    return (ssize_t)size;
}

static char *put_utf8(char *out, uint32_t point)
{
    static const unsigned char lead[] = {0x00, 0xc0, 0xe0, 0xf0};
    int extra = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    *out++ = (char)(lead[extra] | point >> (6 * extra));
    while (extra--)
        *out++ = (char)(0x80 | (point >> (6 * extra) & 0x3f));
    return out;
}

/* What Notepad calls "Unicode" and PowerShell writes for '>'. iconv would load a library. */
static size_t from_utf16(const unsigned char *bytes, size_t size, char *text)
{
    int high = bytes[0] == 0xff;
    char *out = text;
    uint32_t surrogate = 0;
    for (size_t i = 0; i + 1 < size; i += 2) {
        uint32_t unit = (uint32_t)bytes[i + high] << 8 | bytes[i + !high];
        if ((unit & 0xfc00) == 0xd800)
            surrogate = 0x10000 + ((unit & 0x3ff) << 10);
        else
            out = put_utf8(out, (unit & 0xfc00) == 0xdc00 ? surrogate | (unit & 0x3ff) : unit);
    }
    return (size_t)(out - text);
}

static void tidy(char *text)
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
}

static char *decode(const unsigned char *bytes, size_t size, const char **why)
{
    char *text = calloc(2 * size + 1, 1);
    if (!text) {
        *why = strerror(errno);
        return NULL;
    }
    if (size >= 2 && (!memcmp(bytes, "\xff\xfe", 2) || !memcmp(bytes, "\xfe\xff", 2)))
        size = from_utf16(bytes, size, text);
    else
        memcpy(text, bytes, size);
    if (strlen(text) != size) {
        *why = "it is not a text file; save it as UTF-8";
        free(text);
        return NULL;
    }
    tidy(text);
    return text;
}

char *hvd_text_read(int fd, const char **why)
{
    unsigned char *bytes = malloc(HVD_TEXT_MAX + 1);
    ssize_t size = bytes ? read_all(fd, bytes, HVD_TEXT_MAX + 1) : -1;
    char *text = NULL;
    if (size < 0)
        *why = strerror(errno);
    else if (size > HVD_TEXT_MAX)
        *why = "it is larger than 1 MiB";
    else
        text = decode(bytes, (size_t)size, why);
    free(bytes);
    return text;
}
