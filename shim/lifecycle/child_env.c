#include "shim/lifecycle/child_env.h"
#include "shim/base/env.h"
#include "shim/base/log.h"
#include "shim/base/symbol.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* How many variables at the end of the environment are lent, and a "+" if the shim in LD_PRELOAD is too. */
#define LENT_VARIABLE "_HVDSHIM_LENT"

static char **kept, library[PATH_MAX];
static size_t kept_count;

static bool starts_with(const char *text, const char *prefix)
{
    return !strncmp(text, prefix, strlen(prefix));
}

HvdStream hvd_child_env_stream(void)
{
    const char *text = hvd_env(HVD_STREAM_VARIABLE);
    char *end = NULL;
    uint64_t ring = text ? strtoull(text, &end, 16) : 0;
    return end && *end == ':' ? (HvdStream){ring, strtoull(end + 1, NULL, 16)} : (HvdStream){0};
}

bool hvd_child_env_is_traced(void)
{
    const char *text = hvd_env(HVD_STREAM_VARIABLE);
    return text && !strcmp(text, HVD_STREAM_TRACED);
}

static bool is_for_one_child(const char *entry)
{
    return starts_with(entry, HVD_STREAM_VARIABLE "=") || starts_with(entry, HVD_TRACE_VARIABLE "=") ||
           starts_with(entry, LENT_VARIABLE "=");
}

static bool is_needed(const char *entry)
{
    static const char *const prefixes[] = {
        "HVDSHIM_", "_HVDSHIM_", "PYTHONHASHSEED=", "OMP_NUM_THREADS=", "TF_NUM_", "CUDA_VISIBLE_DEVICES="};
    for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++)
        if (starts_with(entry, prefixes[i]))
            return !is_for_one_child(entry);
    return false;
}

static size_t count_of(char *const entries[])
{
    size_t count = 0;
    while (entries && entries[count])
        count++;
    return count;
}

static void hide(const char *lent)
{
    char *end = NULL;
    size_t count = count_of(environ), hidden = strtoul(lent, &end, 10);
    if (environ && hidden <= count)
        environ[count - hidden] = NULL;
    const char *libraries = *end == '+' ? hvd_env("LD_PRELOAD") : NULL;
    if (libraries && strchr(libraries, ':'))
        hvd_env_set("LD_PRELOAD", "%s", strchr(libraries, ':') + 1);
    else if (libraries)
        hvd_env_unset("LD_PRELOAD");
}

void hvd_child_env_keep(void)
{
    Dl_info self;
    if (dladdr((void *)hvd_child_env_keep, &self) && !realpath(self.dli_fname, library))
        snprintf(library, sizeof library, "%s", self.dli_fname);
    kept = hvd_allocate(count_of(environ) + 1, sizeof *kept);
    for (char **entry = environ; kept && entry && *entry; entry++)
        if (is_needed(*entry) && (kept[kept_count] = strdup(*entry)))
            kept_count++;
    /* A program that may train keeps the lent variables, because it reads them later. */
    const char *lent = hvd_env(LENT_VARIABLE);
    if (lent && !dlsym(RTLD_DEFAULT, "PySys_AddAuditHook") && !hvd_library_loaded("libtorch"))
        hide(lent);
    dlerror();
    hvd_env_unset(LENT_VARIABLE);
    hvd_env_unset(HVD_STREAM_VARIABLE);
}

bool hvd_child_env_preloads(const char *libraries)
{
    return libraries && (strstr(libraries, "libhvdshim") || strstr(libraries, basename(library)));
}

size_t hvd_child_env_room(char *const given[])
{
    return count_of(given) + kept_count + 5;
}

static const char *value_in(char *const entries[], const char *entry)
{
    size_t length = strcspn(entry, "=") + 1;
    for (; entries && *entries; entries++)
        if (!strncmp(*entries, entry, length))
            return *entries + length;
    return NULL;
}

void hvd_child_env_lend(char *const given[], HvdStream stream, const char *traced, HvdLoan *loan, char *out[])
{
    const char *libraries = value_in(given, "LD_PRELOAD=");
    bool has_library = hvd_child_env_preloads(libraries), has_job = value_in(given, "_HVDSHIM_JOURNAL=");
    for (char *const *entry = given; entry && *entry; entry++)
        if (!is_for_one_child(*entry) && (has_library || !starts_with(*entry, "LD_PRELOAD=")))
            *out++ = *entry;
    snprintf(*out++ = loan->stream, sizeof loan->stream, HVD_STREAM_VARIABLE "=" HVD_STREAM_FORMAT,
             stream.ring, stream.since);
    if (traced)
        snprintf(*out++ = loan->trace, sizeof loan->trace, HVD_TRACE_VARIABLE "=%s", traced);
    if (!has_library)
        snprintf(*out++ = loan->preload, sizeof loan->preload, "LD_PRELOAD=%s%s%s", library,
                 libraries ? ":" : "", libraries ? libraries : "");
    if (!has_library || !has_job) {
        *out++ = loan->lent;
        size_t count = 0;
        for (size_t i = 0; !has_job && i < kept_count; i++)
            if (!value_in(given, kept[i]))
                out[count++] = kept[i];
        snprintf(loan->lent, sizeof loan->lent, LENT_VARIABLE "=%zu%s", count, has_library ? "" : "+");
        out += count;
    }
    *out = NULL;
}
