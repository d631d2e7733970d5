/* The table of keys, built from keys.def, and the operations that loop over all keys. */
#include "config/config.h"
#include "config/value.h"

#include <stdio.h>
#include <string.h>

const HvdKey hvd_keys[HVD_KEY_COUNT] = {
#define KEY(section, name, kind, scope, ...) \
    {#section, #name, HVD_KIND_##kind, HVD_SCOPE_##scope, __VA_ARGS__, offsetof(HvdConfig, section##_##name)},
#include "config/keys.def"
#undef KEY
};

void hvd_config_defaults(HvdConfig *config)
{
    char why[HVD_WHY_MAX];
    memset(config->given, HVD_NOT_GIVEN, sizeof config->given);
    for (int i = 0; i < HVD_KEY_COUNT; i++)
        hvd_value_parse(&hvd_keys[i], hvd_keys[i].fallback, config, why);
}

void hvd_config_export(const HvdConfig *config, int64_t values[HVD_KEY_COUNT])
{
    memset(values, 0, HVD_KEY_COUNT * sizeof *values);
    for (int i = 0; i < HVD_KEY_COUNT; i++)
        if (hvd_keys[i].scope == HVD_SCOPE_JOB)
            memcpy(&values[i], (const char *)config + hvd_keys[i].offset, sizeof *values);
}

void hvd_config_import(HvdConfig *config, const int64_t values[HVD_KEY_COUNT])
{
    for (int i = 0; i < HVD_KEY_COUNT; i++)
        if (hvd_keys[i].scope == HVD_SCOPE_JOB)
            memcpy((char *)config + hvd_keys[i].offset, &values[i], sizeof *values);
}

void hvd_config_as_variables(const HvdConfig *config, void (*set)(const char *name, const char *format, ...))
{
    for (int i = 0; i < HVD_KEY_COUNT; i++) {
        char name[64], value[PATH_MAX];
        hvd_key_variable(&hvd_keys[i], name, sizeof name);
        hvd_value_format(&hvd_keys[i], config, value, sizeof value);
        if (config->given[i] == HVD_GIVEN)
            set(name, "%s", value);
    }
}

void hvd_key_variable(const HvdKey *key, char *out, size_t size)
{
    snprintf(out, size, "HVDSHIM_%s_%s", key->section, key->name);
    for (char *c = out; *c; c++)
        if (*c >= 'a' && *c <= 'z')
            *c = (char)(*c - 'a' + 'A');
}
