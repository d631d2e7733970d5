/* `hvdshim config`: prints the settings in effect, or the reference of all keys. */
#include "config/value.h"
#include "launch/base/commands.h"

#include <getopt.h>
#include <string.h>

static bool opens_section(int index)
{
    return !index || strcmp(hvd_keys[index].section, hvd_keys[index - 1].section) != 0;
}

/* The output is itself a valid INI file. */
static int print_settings(const char *job_file)
{
    static HvdConfig config;
    static HvdOrigins origins;
    if (!hvd_config_load(
            &config,
            &(HvdConfigRequest){.job_file = job_file, .origins = &origins, .complain = hvd_print_complaint}))
        return 1;
    for (int i = 0; i < HVD_KEY_COUNT; i++) {
        const HvdKey *key = &hvd_keys[i];
        char value[PATH_MAX];
        hvd_value_format(key, &config, value, sizeof value);
        const char *quote = "";
        if (hvd_key_is_text(key))
            quote = strchr(value, '"') ? "'" : "\"";
        if (opens_section(i))
            printf("%s[%s]\n", i ? "\n" : "", key->section);
        int width = printf("%s = %s%s%s", key->name, quote, value, quote);
        printf("%*s # %s\n", width < 30 ? 30 - width : 0, "", origins[i]);
    }
    return 0;
}

/* Prints the text of docs/settings.md. */
static int print_reference(void)
{
    puts("# Settings\n\n"
         "This page is the output of `hvdshim config --reference`. [Configuration](configuration.md) says "
         "where\n"
         "settings go. For those of scope \"job\", rank 0's value holds on every rank.");
    for (int i = 0; i < HVD_KEY_COUNT; i++) {
        const HvdKey *key = &hvd_keys[i];
        char variable[64], accepted[128];
        hvd_key_variable(key, variable, sizeof variable);
        hvd_value_describe(key, accepted, sizeof accepted);
        if (opens_section(i))
            printf("\n## [%s]\n\n| Key and variable | Value | Default | Scope | Meaning "
                   "|\n|---|---|---|---|---|\n",
                   key->section);
        printf("| `%s`, `%s` | %s | %s | %s | %s |\n", key->name, variable, accepted,
               *key->fallback ? key->fallback : "(not set)", key->scope == HVD_SCOPE_JOB ? "job" : "rank",
               key->help);
    }
    return 0;
}

int hvd_command_config(int argc, char **argv)
{
    static const struct option options[] = {{"config", required_argument, NULL, 'c'},
                                            {"reference", no_argument, NULL, 'r'},
                                            {"help", no_argument, NULL, 'h'},
                                            {NULL, 0, NULL, 0}};
    const char *job_file = NULL;
    argv[0] = "hvdshim config"; /* getopt starts its messages with this */
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        if (option == 'r')
            return print_reference();
        if (option != 'c')
            return option == 'h' ? hvd_usage(stdout, 0) : hvd_usage(stderr, HVD_EXIT_USAGE);
        job_file = optarg;
    }
    if (optind < argc) {
        fprintf(stderr, "hvdshim config: unexpected \"%s\"; to check a file, use --config FILE\n",
                argv[optind]);
        return HVD_EXIT_USAGE;
    }
    return print_settings(job_file);
}
