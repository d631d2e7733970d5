/* Splits a run's output into lines, and each line into its wording and its numbers. Measurements of the run
 * itself, such as times and rates, are left out because they differ from run to run. */
#include "launch/base/commands.h"
#include "launch/verify/verify.h"
#include "shim/base/digest.h"
#include "shim/base/log.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum { WORD_BYTES = 32, WORDS_IN_A_LABEL = 3 };

/* A number is a measurement if one of these units follows it, or one of these labels precedes it. */
static const char units[] =
    "@(s|ms|us|µs|μs|ns|?(m)sec?(s)|second?(s))?(/*) @(min?(s)|minute?(s)|m|h|hr?(s)|hour?(s))?(/*) "
    "*/@(s|sec|second|min) fps hz tflop* gflop* [kmgt]?(i)b";
static const char labels[] =
    "time times runtime walltime elapsed took eta duration latency speed throughput remaining "
    "sec?(s) second?(s) ms */@(s|sec|second) fps dt mfu mem memory rss pid threads";

static void *grow(void *array, size_t count, size_t item_bytes)
{
    if (count & (count - 1))
        return array;
    if (!(array = reallocarray(array, count ? 2 * count : 1, item_bytes))) {
        hvd_log(HVD_FATAL, "out of memory for the program's output");
        exit(EXIT_FAILURE);
    }
    return array;
}

static bool is_letter(char c)
{
    return isalpha((unsigned char)c) || c == '/' || c & 0x80;
}

static bool word_matches(const char *begin, const char *end, const char *patterns)
{
    char word[WORD_BYTES] = "";
    for (int i = 0; begin + i < end && i < WORD_BYTES - 1; i++)
        word[i] = (char)tolower((unsigned char)begin[i]);
    return hvd_matches(word, patterns);
}

/* Whether the text since the previous number, from `begin` to `end`, labels a measurement. */
static bool labels_a_measure(const char *begin, const char *end)
{
    for (int words = 0; words < WORDS_IN_A_LABEL; words++) {
        for (; end > begin && !is_letter(end[-1]); end--)
            if (words && strchr(",;|", end[-1]))
                return false;
        const char *word = end;
        while (word > begin && is_letter(word[-1]))
            word--;
        if (word_matches(word, end, "*loss* acc* err* lr"))
            return false;
        if (word_matches(word, end, labels))
            return true;
        end = word;
    }
    return false;
}

/* Returns the end of a unit that follows a number, or NULL. In "loss 0.5 ms: 3", "ms" is a label instead. */
static const char *skip_unit(const char *text)
{
    const char *word = text + (*text == ' '), *end = word;
    while (is_letter(*end))
        end++;
    bool is_label = word != text && (*end == ':' || *end == '=');
    return !is_label && word_matches(word, end, units) ? end : NULL;
}

/* Returns the end of a time of day, a date or an address that starts here, or NULL. */
static const char *skip_stamp(const char *text)
{
    const char *end = text + strspn(text, "0123456789");
    if (*text == '0' && text[1] == 'x')
        return text + 2 + strspn(text + 2, "0123456789abcdefABCDEF");
    bool is_time = end - text <= 2 && *end == ':' && strspn(end + 1, "0123456789") == 2 && end[3] != '.';
    bool is_date = end - text == 4 && (*end == '-' || *end == '/') && strspn(end + 1, "0123456789") == 2 &&
                   end[3] == *end;
    if (!is_time && !is_date)
        return NULL;
    while (isdigit((unsigned char)*end) || (*end && strchr(":-/.,T", *end) && isdigit((unsigned char)end[1])))
        end++;
    return end;
}

static HvdNumber read_number(const char *text, const char **end)
{
    HvdNumber number = {strtod(text, (char **)end), 0};
    *end -= (*end)[-1] == '.'; /* leave a full stop, or the point of NumPy's "3." */
    const char *point = memchr(text, '.', (size_t)(*end - text));
    const char *exponent = text + strcspn(text, "eE");
    if (!point && exponent >= *end)
        return number;
    long power = exponent < *end ? strtol(exponent + 1, NULL, 10) : 0;
    power -= point ? MIN(exponent, *end) - point - 1 : 0;
    number.unit = 1;
    for (long i = 0; i < MIN(labs(power), 300); i++)
        number.unit *= power < 0 ? 0.1 : 10;
    return number;
}

static bool begins_number(const char *at, const char *line)
{
    bool has_sign = (*at == '-' || *at == '+') && (at == line || !isalnum((unsigned char)at[-1]));
    return isdigit((unsigned char)at[has_sign]);
}

static void take_apart(HvdLine *line)
{
    const char *label = line->text;
    bool was_measure = false;
    for (const char *at = label; *at;) {
        if (!begins_number(at, line->text)) {
            /* Spaces and points are no wording: columns are padded, and NumPy prints "1." beside "0.5". */
            if (!isspace((unsigned char)*at) && *at != '.')
                line->wording = hvd_mix(line->wording, (unsigned char)*at);
            at++;
            continue;
        }
        const char *stamp = skip_stamp(at), *end = stamp, *unit = NULL;
        HvdNumber number = stamp ? (HvdNumber){0} : read_number(at, &end);
        /* As in "Time 0.3 (0.4)", where the second is the average. */
        bool is_average =
            was_measure && memchr(label, '(', (size_t)(at - label)) && label + strspn(label, " (") == at;
        was_measure = stamp || (unit = skip_unit(end)) || is_average || labels_a_measure(label, at);
        if (!was_measure) {
            line->numbers = grow(line->numbers, (size_t)line->count, sizeof number);
            line->numbers[line->count++] = number;
            line->wording = hvd_mix(line->wording, 0);
        }
        label = at = unit ? unit : end;
    }
}

/* Reduces a line to what a terminal would finally show. Returns the number of step marks in it. */
static int clean(char *text, bool *was_redrawn)
{
    int marks = 0;
    char *out = text;
    for (const char *in = text; *in && *in != '\n'; in++) {
        if (!strncmp(in, HVD_STEP_MARK, strlen(HVD_STEP_MARK))) {
            in += strlen(HVD_STEP_MARK) - 1;
            marks++;
        } else if (*in == '\033' && in[1] == '[') {
            in += 1 + strspn(in + 2, "0123456789;?");
            in += in[1] != '\0';
        } else if ((*in == '\r' && in[1] != '\n') || *in == '\b') {
            out = text;
            *was_redrawn = true;
        } else if (*in != '\r') {
            *out++ = *in;
        }
    }
    *out = '\0';
    return marks;
}

static bool is_bar(const char *text)
{
    return strstr(text, "%|") || strstr(text, "━") || strstr(text, "█") || strstr(text, "[=") ||
           strstr(text, "[>");
}

/* Keras ends an epoch with "10/10", a full bar, and its metrics. */
static bool is_final_bar(const char *text)
{
    char *end = NULL;
    long done = strtol(text, &end, 10);
    return done && *end == '/' && strtol(end + 1, NULL, 10) == done;
}

static void read_stream(const HvdRun *run, bool is_error, int last_step, HvdPrinted *printed)
{
    FILE *file = hvd_run_open(run, "rank.%0*d/%s", snprintf(NULL, 0, "%d", run->ranks - 1), 0,
                              is_error ? "stderr" : "stdout");
    char *text = NULL;
    size_t room = 0;
    int step = 0;
    for (ssize_t length; file && (length = getline(&text, &room, file)) > 0;) {
        for (char *zero; (zero = memchr(text, '\0', (size_t)length));)
            *zero = ' ';
        bool was_redrawn = false;
        if ((step += clean(text, &was_redrawn)) > last_step)
            break;
        if (!text[strspn(text, " \t")] || (is_bar(text) && !is_final_bar(text)) ||
            (is_error && !strncmp(text, "hvdshim:", strlen("hvdshim:"))))
            continue;
        HvdLine line = {text, is_error, .step = step, .is_optional = is_error || was_redrawn || is_bar(text)};
        take_apart(&line);
        printed->at = grow(printed->at, printed->count, sizeof line);
        printed->at[printed->count++] = line;
        text = NULL;
        room = 0;
    }
    free(text);
    if (file)
        fclose(file);
}

HvdPrinted hvd_printed_read(const HvdRun *run, int last_step)
{
    HvdPrinted printed = {0};
    read_stream(run, false, last_step, &printed);
    read_stream(run, true, last_step, &printed);
    return printed;
}
