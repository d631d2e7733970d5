/* Loads the settings layer by layer: the defaults, three files, Horovod's variables, and then ours. */
#include "config/config.h"
#include "config/horovod_env.h"
#include "config/ini_reader.h"
#include "config/spelling.h"
#include "config/text_file.h"
#include "config/value.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_COMPLAINTS = 20 };

typedef enum { FILE_SYSTEM, FILE_USER, FILE_NAMED, FILE_FOUND } FileRole;

typedef struct {
    HvdConfig *config;
    const HvdConfigRequest *request;
    int errors, warnings;
    const char *path;
    FileRole role;
    int set_on_line[HVD_KEY_COUNT];
    char where[HVD_ORIGIN_MAX];
} Loader;

__attribute__((format(printf, 3, 4))) static void complain(Loader *loader, bool is_error, const char *format,
                                                           ...)
{
    int *count = is_error ? &loader->errors : &loader->warnings;
    if (++*count > MOST_COMPLAINTS)
        return;
    char message[2 * HVD_ORIGIN_MAX];
    int used = snprintf(message, sizeof message, "%s: ", loader->where);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + used, sizeof message - (size_t)used, format, arguments);
    va_end(arguments);
    loader->request->complain(loader->request->context, is_error, message);
}

static void assign(Loader *loader, int index, const char *value)
{
    const HvdKey *key = &hvd_keys[index];
    char why[HVD_WHY_MAX];
    if (key->kind == HVD_KIND_COMMAND && *value && loader->path && loader->role == FILE_FOUND) {
        complain(loader, true,
                 "%s in [%s] can run a program, and this file was merely found; name it with --config or "
                 "HVDSHIM_CONFIG",
                 key->name, key->section);
        return;
    }
    if (!hvd_value_parse(key, value, loader->config, why)) {
        complain(loader, true, "bad value \"%.80s\" for %s in [%s]: %s", value, key->name, key->section, why);
        return;
    }
    loader->config->given[index] = loader->role == FILE_SYSTEM ? HVD_NOT_GIVEN : HVD_GIVEN;
    if (loader->request->origins)
        memcpy((*loader->request->origins)[index], loader->where, HVD_ORIGIN_MAX);
}

static void list_add(char *list, size_t size, const char *word)
{
    size_t used = strlen(list);
    snprintf(list + used, size - used, "%s%s", used ? ", " : "", word);
}

static void unknown_key(Loader *loader, const char *section, const char *name)
{
    /* Several versions of hvdshim may share the cluster's file, so an unknown key there is only a warning. */
    bool is_error = loader->role != FILE_SYSTEM;
    if ((is_error ? loader->errors : loader->warnings) >= MOST_COMPLAINTS)
        return; /* no more complaints are shown, so skip the search for a suggestion */
    HvdSuggestion heading = {.word = section}, sibling = {.word = name}, elsewhere = {.word = name};
    const char *its_section = NULL;
    char sections[256] = "", siblings[256] = "";
    for (int i = 0; i < HVD_KEY_COUNT; i++) {
        const HvdKey *key = &hvd_keys[i];
        if (!i || strcmp(key->section, key[-1].section) != 0)
            list_add(sections, sizeof sections, key->section);
        hvd_spelling_consider(&heading, key->section);
        if (hvd_spelling_equal(section, key->section)) {
            hvd_spelling_consider(&sibling, key->name);
            list_add(siblings, sizeof siblings, key->name);
        } else if (hvd_spelling_consider(&elsewhere, key->name)) {
            its_section = key->section;
        }
    }

    char hint[320];
    if (*section && !*siblings && heading.best[0])
        snprintf(hint, sizeof hint, "did you mean [%s]?", heading.best);
    else if (sibling.best[0] && (!its_section || sibling.distance <= elsewhere.distance))
        snprintf(hint, sizeof hint, "did you mean \"%s\"?", sibling.best);
    else if (its_section && (*siblings || !*section))
        snprintf(hint, sizeof hint, "did you mean \"%s\" in [%s]?", elsewhere.best, its_section);
    else
        snprintf(hint, sizeof hint, "the %s are %s", *siblings ? "keys" : "sections",
                 *siblings ? siblings : sections);

    if (!*section)
        complain(loader, is_error, "key \"%.80s\" comes before any [section]; %s", name, hint);
    else if (!*siblings)
        complain(loader, is_error, "key \"%.80s\" is in the unknown section [%s]; %s", name, section, hint);
    else
        complain(loader, is_error, "unknown key \"%.80s\" in [%s]; %s", name, section, hint);
}

static void at_line(Loader *loader, int line)
{
    snprintf(loader->where, sizeof loader->where, "%.490s:%d", loader->path, line);
}

static void on_entry(void *context, int line, const char *section, const char *name, const char *value)
{
    Loader *loader = context;
    at_line(loader, line);
    for (int i = 0; i < HVD_KEY_COUNT; i++) {
        const HvdKey *key = &hvd_keys[i];
        if (!hvd_spelling_equal(section, key->section) || !hvd_spelling_equal(name, key->name))
            continue;
        if (loader->set_on_line[i])
            complain(loader, false, "%s in [%s] replaces the value on line %d", key->name, key->section,
                     loader->set_on_line[i]);
        loader->set_on_line[i] = line;
        /* ';' and '#' can be part of a text value only. In other values they start a comment anywhere. */
        char word[256];
        size_t length = strcspn(value, ";#");
        if (!hvd_key_is_text(key) && length < sizeof word) {
            snprintf(word, sizeof word, "%.*s", (int)length, value);
            value = word;
        }
        assign(loader, i, value);
        return;
    }
    unknown_key(loader, section, name);
}

static void on_error(void *context, int line, const char *message)
{
    at_line(context, line);
    complain(context, true, "%s", message);
}

/* Returns why a file in the working directory is not trusted, or NULL. Anyone may have left it there. */
static const char *distrust(int fd)
{
    struct stat status;
    if (fstat(fd, &status) != 0 || !S_ISREG(status.st_mode))
        return "is not a regular file";
    if (status.st_uid != geteuid())
        return "belongs to another user";
    return status.st_mode & S_IWOTH ? "is writable by everyone" : NULL;
}

static void load_file(Loader *loader, const char *path, FileRole role)
{
    loader->path = path;
    loader->role = role;
    memset(loader->set_on_line, 0, sizeof loader->set_on_line);
    snprintf(loader->where, sizeof loader->where, "%.500s", path);
    struct stat status;
    if (loader->request->spare_pipes && stat(path, &status) == 0 && !S_ISREG(status.st_mode))
        return;
    int fd = open(path, O_RDONLY | O_CLOEXEC | (role == FILE_NAMED ? 0 : O_NONBLOCK));
    if (fd < 0) {
        if (role == FILE_NAMED || (errno != ENOENT && errno != ENOTDIR))
            complain(loader, role == FILE_NAMED, "cannot open it: %s", strerror(errno));
        return;
    }
    const char *why = role == FILE_FOUND ? distrust(fd) : NULL;
    char *text = NULL;
    if (why)
        complain(loader, false, "ignored, because it %s; to use it anyway, name it in HVDSHIM_CONFIG", why);
    else if ((text = hvd_text_read(fd, &why)))
        hvd_ini_parse(text, &(HvdIniEvents){on_entry, on_error, loader});
    else
        complain(loader, true, "cannot read it: %s", why);
    free(text);
    close(fd);
}

static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static void load_files(Loader *loader)
{
    const char *system = variable("_HVDSHIM_SYSTEM_CONFIG");
    load_file(loader, system ? system : "/etc/hvdshim.ini", FILE_SYSTEM);

    char path[PATH_MAX];
    const char *xdg = variable("XDG_CONFIG_HOME"), *base = xdg ? xdg : variable("HOME");
    if (base) {
        snprintf(path, sizeof path, "%s%s/hvdshim.ini", base, xdg ? "" : "/.config");
        load_file(loader, path, FILE_USER);
    }

    const char *job = loader->request->job_file ? loader->request->job_file : variable("HVDSHIM_CONFIG");
    load_file(loader, job ? job : "./hvdshim.ini", job ? FILE_NAMED : FILE_FOUND);
    loader->path = NULL;
}

static void on_horovod_variable(void *context, const char *name, int key, const char *value)
{
    Loader *loader = context;
    snprintf(loader->where, sizeof loader->where, "%s", name);
    assign(loader, key, value);
    loader->config->given[key] = HVD_GIVEN_TO_HOROVOD;
}

static void load_own_variable(Loader *loader, const char *name, const char *value)
{
    static const char *const not_settings[] = {"HVDSHIM_CONFIG", "HVDSHIM_RANK", "HVDSHIM_RESTARTS",
                                               "HVDSHIM_SIZE"};
    /* Compare names without the common prefix, which would make all of them look similar. */
    const size_t prefix = strlen("HVDSHIM_");
    HvdSuggestion near = {.word = name + prefix};
    for (size_t i = 0; i < sizeof not_settings / sizeof *not_settings; i++) {
        if (!strcmp(name, not_settings[i]))
            return;
        hvd_spelling_consider(&near, not_settings[i] + prefix);
    }
    for (int i = 0; i < HVD_KEY_COUNT; i++) {
        char known[64];
        hvd_key_variable(&hvd_keys[i], known, sizeof known);
        if (hvd_spelling_equal(name, known)) {
            if (*value || hvd_key_is_text(&hvd_keys[i]))
                assign(loader, i, value);
            return;
        }
        hvd_spelling_consider(&near, known + prefix);
    }
    if (near.best[0])
        complain(loader, true, "unknown variable; did you mean HVDSHIM_%s?", near.best);
    else
        complain(loader, true, "unknown variable; `hvdshim config --reference` lists them");
}

static void load_own_variables(Loader *loader)
{
    for (char **entry = environ; entry && *entry; entry++) {
        const char *equals = strchr(*entry, '=');
        if (!equals || strncmp(*entry, "HVDSHIM_", strlen("HVDSHIM_")) != 0)
            continue;
        snprintf(loader->where, sizeof loader->where, "%.*s", (int)(equals - *entry), *entry);
        load_own_variable(loader, loader->where, equals + 1);
    }
}

bool hvd_config_load(HvdConfig *config, const HvdConfigRequest *request)
{
    Loader loader = {.config = config, .request = request};
    hvd_config_defaults(config);
    for (int i = 0; request->origins && i < HVD_KEY_COUNT; i++)
        snprintf((*request->origins)[i], HVD_ORIGIN_MAX, "default");
    load_files(&loader);
    hvd_horovod_read(request->has_horovod, on_horovod_variable, &loader);
    if (!request->has_horovod && !variable("_HVDSHIM_WARNED") &&
        hvd_horovod_list_meaningless(loader.where, sizeof loader.where))
        complain(&loader, false, "no meaning here, and no effect");
    load_own_variables(&loader);
    return loader.errors == 0;
}
