/* The doctor's rows, and the conclusion that follows from them. */
#include "launch/doctor/doctor.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { LABEL_WIDTH = 12, STATE_WIDTH = 16, INDENT = LABEL_WIDTH + STATE_WIDTH + 2, LEAST_ROOM = 30 };

static bool given[HVD_REFUSED + 1], has_problem;

/* Replaces control characters, since a file's name may hold a newline or a terminal's escape sequence. */
static void print_plainly(const char *text, size_t length)
{
    for (size_t i = 0; i < length; i++)
        putchar((unsigned char)text[i] < ' ' || text[i] == '\x7f' ? '?' : text[i]);
}

static void print_column(const char *text, int width)
{
    int length = (int)strlen(text);
    print_plainly(text, (size_t)length);
    printf("%*s", length < width ? width - length + 1 : 1, "");
}

/* Only a terminal gets folded lines, so that grep finds whole rows. */
static void print_folded(const char *text)
{
    struct winsize window;
    bool folds = ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col >= INDENT + LEAST_ROOM;
    size_t room = folds ? (size_t)window.ws_col - INDENT : SIZE_MAX;
    while (strlen(text) > room) {
        const char *end = memrchr(text, ' ', room);
        if (!end && !(end = strchr(text, ' ')))
            break;
        print_plainly(text, (size_t)(end - text));
        printf("\n%*s", INDENT, "");
        text = end + 1;
    }
    print_plainly(text, strlen(text));
}

static void print_row(const char *label, const char *state, const char *format, va_list arguments)
{
    char text[2 * PATH_MAX];
    vsnprintf(text, sizeof text, format, arguments);
    print_column(label, LABEL_WIDTH);
    if (*text)
        print_column(state, STATE_WIDTH);
    print_folded(*text ? text : state);
    putchar('\n');
}

void hvd_row(const char *label, const char *state, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_row(label, state, format, arguments);
    va_end(arguments);
}

void hvd_verdict(const char *label, HvdVerdict verdict, const char *format, ...)
{
    static const char *const names[] = {"routed",   "watched",  "distributed", "passed through",
                                        "not seen", "not used", "cannot tell", "refused"};
    va_list arguments;
    va_start(arguments, format);
    print_row(label, names[verdict], format, arguments);
    va_end(arguments);
    given[verdict] = true;
}

bool hvd_problem(const char *label, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_row(label, "problem", format, arguments);
    va_end(arguments);
    has_problem = true;
    return false;
}

int hvd_conclude(void)
{
    bool served = given[HVD_ROUTED] || given[HVD_WATCHED] || given[HVD_DISTRIBUTED];
    bool fails = has_problem || given[HVD_REFUSED] || (!served && !given[HVD_UNKNOWN]);
    if (fails)
        hvd_row("Result", "not served", "%s", given[HVD_REFUSED] ? "the job would stop" : "");
    else if (served)
        hvd_row("Result", "served", "%s", "");
    else
        hvd_row("Result", "cannot tell",
                "run it with HVDSHIM_LOG_LEVEL=info, and the shim says what it does");
    return fails;
}
