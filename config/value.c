#include "config/value.h"
#include "config/spelling.h"

#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SECOND 1000000000LL

enum { WORD_MAX = 32 };

/* A unit is printed in its first spelling. Tables of units start with the largest, and end with NULL. */
typedef struct {
    const char *spellings;
    int64_t factor;
} Unit;

static const Unit size_units[] = {
    {"TiB Ti T", 1LL << 40}, {"TB", 1000000000000LL},
    {"GiB Gi G", 1 << 30},   {"GB", 1000000000},
    {"MiB Mi M", 1 << 20},   {"MB", 1000000},
    {"KiB Ki K", 1 << 10},   {"kB", 1000},
    {"B byte bytes", 1},     {NULL, 0},
};

static const Unit time_units[] = {
    {"h hr hour hours", 3600 * SECOND},
    {"min m mins minute minutes", 60 * SECOND},
    {"s sec secs second seconds", SECOND},
    {"ms msec millisecond milliseconds", 1000000},
    {"us usec \xc2\xb5s \xce\xbcs microsecond microseconds", 1000},
    {"ns", 1},
    {NULL, 0},
};

static const Unit no_units[] = {{NULL, 0}};

static const Unit *units_of(const HvdKey *key)
{
    if (key->kind == HVD_KIND_COUNT || key->kind == HVD_KIND_FACTOR)
        return no_units;
    return key->kind == HVD_KIND_SIZE ? size_units : time_units;
}

/* Copies a word out of a list separated by spaces. */
static bool word_at(const char *list, int64_t index, char word[WORD_MAX])
{
    for (; index > 0 && list; index--) {
        list = strchr(list, ' ');
        list = list ? list + 1 : NULL;
    }
    if (list)
        snprintf(word, WORD_MAX, "%.*s", (int)strcspn(list, " "), list);
    return list != NULL;
}

static int word_index(const char *list, const char *text)
{
    char word[WORD_MAX];
    for (int i = 0; word_at(list, i, word); i++)
        if (hvd_spelling_equal(word, text))
            return i;
    return -1;
}

static void format_factor(int64_t value, char *out, size_t size)
{
    int64_t fraction = value % HVD_FACTOR_ONE;
    int digits = 9;
    for (; digits && fraction % 10 == 0; digits--)
        fraction /= 10;
    snprintf(out, size, "%" PRId64 "%s%.*" PRId64, value / HVD_FACTOR_ONE, digits ? "." : "", digits,
             fraction);
}

static void format_quantity(const HvdKey *key, int64_t value, char *out, size_t size)
{
    if (key->kind == HVD_KIND_FACTOR) {
        format_factor(value, out, size);
        return;
    }
    char unit[WORD_MAX] = "";
    const Unit *u = units_of(key);
    while (u->factor && (value % u->factor || (u->factor == 60 * SECOND && value <= u->factor)))
        u++;
    if (u->factor && value) {
        word_at(u->spellings, 0, unit);
        value /= u->factor;
    }
    snprintf(out, size, "%" PRId64 "%s", value, unit);
}

void hvd_value_describe(const HvdKey *key, char *out, size_t size)
{
    static const char *const plain[] = {
        [HVD_KIND_CHOICE] = "",
        [HVD_KIND_SWITCH] = "on or off",
        [HVD_KIND_COUNT] = "a whole number",
        [HVD_KIND_SIZE] = "a size, such as 8MiB",
        [HVD_KIND_TIME] = "a time, such as 2500us or 30s",
        [HVD_KIND_DEADLINE] = "a time, such as 60s, or never",
        [HVD_KIND_FACTOR] = "a number",
        [HVD_KIND_PATH] = "a path",
        [HVD_KIND_TEXT] = "text",
        [HVD_KIND_COMMAND] = "words, quoted as in a shell",
    };
    char word[WORD_MAX], next[WORD_MAX];
    snprintf(out, size, "%s", plain[key->kind]);
    for (int i = 0; word_at(key->choices, i, word); i++) {
        const char *joint = word_at(key->choices, i + 1, next) ? ", " : " or ";
        size_t used = strlen(out);
        snprintf(out + used, size - used, "%s%s", used ? joint : "", word);
    }
}

static bool expected(const HvdKey *key, char why[HVD_WHY_MAX])
{
    char accepted[128];
    hvd_value_describe(key, accepted, sizeof accepted);
    snprintf(why, HVD_WHY_MAX, "expected %s", accepted);
    return false;
}

static bool parse_switch(const HvdKey *key, const char *text, int64_t *value, char why[HVD_WHY_MAX])
{
    *value = word_index("on true yes 1 enabled", text) >= 0;
    return *value || word_index("off false no 0 disabled", text) >= 0 || expected(key, why);
}

static bool parse_choice(const HvdKey *key, const char *text, int64_t *value, char why[HVD_WHY_MAX])
{
    static const char *const synonyms[][2] = {{"warn", "warning"}, {"true", "on"},      {"yes", "on"},
                                              {"false", "off"},    {"no", "off"},       {"off", "none"},
                                              {"float16", "fp16"}, {"bfloat16", "bf16"}};
    *value = word_index(key->choices, text);
    for (size_t i = 0; *value < 0 && i < sizeof synonyms / sizeof *synonyms; i++)
        if (hvd_spelling_equal(text, synonyms[i][0]))
            *value = word_index(key->choices, synonyms[i][1]);
    if (*value >= 0)
        return true;

    HvdSuggestion near = {.word = text};
    char word[WORD_MAX];
    for (int i = 0; word_at(key->choices, i, word); i++)
        hvd_spelling_consider(&near, word);
    expected(key, why);
    size_t used = strlen(why);
    if (near.best[0])
        snprintf(why + used, HVD_WHY_MAX - used, "; did you mean \"%s\"?", near.best);
    return false;
}

/* Parses a decimal number, whatever the program's locale. Returns the rest of the text, or NULL. */
static const char *parse_decimal(const char *text, long double *number)
{
    char *end = NULL;
    locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
    int error = errno;
    errno = 0;
    *number = strtold_l(text, &end, plain);
    bool underflows = errno == ERANGE && *number < 1;
    freelocale(plain);
    errno = error;
    /* strtold also takes negative and hexadecimal numbers, "inf" and "nan". */
    bool is_decimal = end > text && *text != '-' && end <= text + strspn(text, "0123456789.eE+-");
    return is_decimal && !underflows ? end + strspn(end, " \t") : NULL;
}

bool hvd_value_is_bare_number(const char *text)
{
    long double number = 0;
    const char *rest = parse_decimal(text, &number);
    return rest && !*rest;
}

static bool parse_quantity(const HvdKey *key, const char *text, int64_t *value, char why[HVD_WHY_MAX])
{
    if (key->kind == HVD_KIND_DEADLINE && word_index("never off none", text) >= 0) {
        *value = 0;
        return true;
    }
    if (word_index(key->choices, text) >= 0) {
        *value = -1 - word_index(key->choices, text);
        return true;
    }
    long double number = 0;
    const char *suffix = parse_decimal(text, &number);
    if (!suffix)
        return expected(key, why);
    const Unit *unit = units_of(key);
    if (*suffix) {
        while (unit->factor && word_index(unit->spellings, suffix) < 0)
            unit++;
        if (!unit->factor)
            return expected(key, why);
        number *= (long double)unit->factor;
    } else if (key->kind == HVD_KIND_FACTOR) {
        number *= HVD_FACTOR_ONE;
    } else if (unit == time_units && number != 0) {
        snprintf(why, HVD_WHY_MAX, "a time needs a unit; did you mean \"%.20sms\" or \"%.20ss\"?", text,
                 text);
        return false;
    }
    if (!(number >= (long double)key->minimum && number <= (long double)key->maximum)) {
        char bound[64];
        bool low = number < (long double)key->minimum;
        format_quantity(key, low ? key->minimum : key->maximum, bound, sizeof bound);
        snprintf(why, HVD_WHY_MAX, "the %s is %s", low ? "minimum" : "maximum", bound);
        return false;
    }
    *value = (int64_t)(number + 0.5L);
    return *suffix || key->kind == HVD_KIND_FACTOR || (long double)*value == number || expected(key, why);
}

static bool parse_text(const HvdKey *key, const char *text, char *path, char why[HVD_WHY_MAX])
{
    if (strlen(text) >= PATH_MAX) {
        snprintf(why, HVD_WHY_MAX, "%s has at most %d bytes",
                 key->kind == HVD_KIND_PATH ? "a path" : "the text", PATH_MAX - 1);
        return false;
    }
    for (const char *c = strchr(text, '%'); c && key->kind == HVD_KIND_PATH; c = strchr(c + 2, '%')) {
        if (!c[1] || !strchr("rj%", c[1])) {
            snprintf(why, HVD_WHY_MAX, "a path may hold %%r (rank), %%j (job) and %%%% (a percent sign)");
            return false;
        }
    }
    snprintf(path, PATH_MAX, "%s", text);
    return true;
}

bool hvd_value_parse(const HvdKey *key, const char *text, HvdConfig *config, char why[HVD_WHY_MAX])
{
    char *field = (char *)config + key->offset;
    if (hvd_key_is_text(key))
        return parse_text(key, text, field, why);
    int64_t value = 0;
    bool ok = key->kind == HVD_KIND_CHOICE   ? parse_choice(key, text, &value, why)
              : key->kind == HVD_KIND_SWITCH ? parse_switch(key, text, &value, why)
                                             : parse_quantity(key, text, &value, why);
    if (ok)
        memcpy(field, &value, sizeof value);
    return ok;
}

void hvd_value_format(const HvdKey *key, const HvdConfig *config, char *out, size_t size)
{
    const char *field = (const char *)config + key->offset;
    char word[WORD_MAX] = "";
    int64_t value = 0;
    memcpy(&value, field, sizeof value);
    if (hvd_key_is_text(key))
        snprintf(out, size, "%s", field);
    else if (key->kind == HVD_KIND_SWITCH)
        snprintf(out, size, "%s", value ? "on" : "off");
    else if ((key->kind == HVD_KIND_CHOICE || value < 0) &&
             word_at(key->choices, value < 0 ? -1 - value : value, word))
        snprintf(out, size, "%s", word);
    else if (key->kind == HVD_KIND_DEADLINE && !value)
        snprintf(out, size, "never");
    else
        format_quantity(key, value, out, size);
}

const char *hvd_value_literal_path(const char *path, char text[PATH_MAX + 2])
{
    char *end = text;
    for (*end = '\0'; *path && end < text + PATH_MAX; path++)
        end = stpcpy(end, *path == '%' ? "%%" : (char[]){*path, '\0'});
    return text;
}
