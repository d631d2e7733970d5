/* Tests of the INI reader and of the parsing of values. */
#include "config/value.h"
#include "tests/unit/unit.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static HvdConfig config;
static char complaints[32768];

static void collect(void *context, bool is_error, const char *message)
{
    (void)context;
    size_t used = strlen(complaints);
    snprintf(complaints + used, sizeof complaints - used, "%s %s\n", is_error ? "E" : "W", message);
}

static bool load_bytes(const char *bytes, size_t size)
{
    char path[64];
    int fd = memfd_create("ini", 0);
    assert_int_equal(write(fd, bytes, size), size);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    complaints[0] = '\0';
    bool valid = hvd_config_load(&config, &(HvdConfigRequest){.job_file = path, .complain = collect});
    close(fd);
    return valid;
}

static bool load(const char *text)
{
    return load_bytes(text, strlen(text));
}

static void defaults_are_valid_and_print_as_written(void **state)
{
    (void)state;
    for (int i = 0; i < HVD_KEY_COUNT; i++) {
        char why[HVD_WHY_MAX], text[64];
        assert_true(hvd_value_parse(&hvd_keys[i], hvd_keys[i].fallback, &config, why));
        hvd_value_format(&hvd_keys[i], &config, text, sizeof text);
        assert_string_equal(text, hvd_keys[i].fallback);
    }
}

static void quantities(void **state)
{
    (void)state;
    static const struct {
        int key;
        const char *text;
        int64_t value; /* -1: refused */
    } cases[] = {
        {HVD_KEY_fusion_threshold, "8MiB", 8 << 20},
        {HVD_KEY_fusion_threshold, "8 MB", 8000000},
        {HVD_KEY_fusion_threshold, "8m", 8 << 20},
        {HVD_KEY_fusion_threshold, "1.5 gib", 3 << 29},
        {HVD_KEY_fusion_threshold, "4096", 4096},
        {HVD_KEY_fusion_threshold, "0", 0},
        {HVD_KEY_fusion_threshold, "-1", -1},
        {HVD_KEY_fusion_threshold, "-0", -1},
        {HVD_KEY_fusion_threshold, "0x10", -1},
        {HVD_KEY_fusion_threshold, "nan", -1},
        {HVD_KEY_fusion_threshold, "1.5", -1},
        {HVD_KEY_fusion_threshold, "1,5MiB", -1},
        {HVD_KEY_fusion_threshold, "8 ms", -1},
        {HVD_KEY_fusion_threshold, "99999999999999999999999TiB", -1},
        {HVD_KEY_fusion_threshold, "", -1},
        {HVD_KEY_fusion_cycle_time, "2500us", 2500000},
        {HVD_KEY_fusion_cycle_time, "2500 µs", 2500000},
        {HVD_KEY_fusion_cycle_time, ".1S", 100000000},
        {HVD_KEY_fusion_cycle_time, "5", -1},
        {HVD_KEY_fusion_cycle_time, "never", -1},
        {HVD_KEY_fusion_cycle_time, "11s", -1},
        {HVD_KEY_optimizer_lr_scale, "0.25", HVD_FACTOR_ONE / 4},
        {HVD_KEY_optimizer_lr_scale, "1e-3", HVD_FACTOR_ONE / 1000},
        {HVD_KEY_optimizer_lr_scale, "+2.5E+1", 25LL * HVD_FACTOR_ONE},
        {HVD_KEY_optimizer_lr_scale, "1e", -1},
        {HVD_KEY_optimizer_lr_scale, "e3", -1},
        {HVD_KEY_optimizer_lr_scale, "1e99999999999", -1},
        {HVD_KEY_stall_warn_after, "1e-9999", -1},
        {HVD_KEY_optimizer_lr_scale, "1e-99999999999", -1},
        {HVD_KEY_fusion_cycle_time, "2e-3 s", 2000000},
        {HVD_KEY_fusion_cache_capacity, "1.2e3", 1200},
        {HVD_KEY_fusion_cache_capacity, "15e-1", -1},
        {HVD_KEY_optimizer_lr_scale, "Sqrt", HVD_LR_SQRT},
        {HVD_KEY_optimizer_lr_scale, "0", -1},
        {HVD_KEY_optimizer_lr_scale, "2x", -1},
        {HVD_KEY_optimizer_sync_batchnorm, "false", HVD_SYNC_OFF},
        {HVD_KEY_stall_warn_after, "2 min", 120000000000},
        {HVD_KEY_stall_warn_after, "Never", 0},
        {HVD_KEY_fusion_cache_capacity, "12", 12},
        {HVD_KEY_fusion_cache_capacity, "12KiB", -1},
        {HVD_KEY_engine_hierarchical, "False", 0},
        {HVD_KEY_engine_hierarchical, "maybe", -1},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char why[HVD_WHY_MAX];
        const HvdKey *key = &hvd_keys[cases[i].key];
        int64_t value = -1;
        if (hvd_value_parse(key, cases[i].text, &config, why))
            memcpy(&value, (char *)&config + key->offset, sizeof value);
        if (value != cases[i].value)
            fail_msg("\"%s\" gave %ld", cases[i].text, (long)value);
    }
}

static void files_as_people_save_them(void **state)
{
    (void)state;
    static const char *const files[] = {
        "[fusion]\nthreshold=8MiB\ncycle_time=2ms",
        "\xef\xbb\xbf[fusion]\r\nthreshold = 8MiB\r\ncycle_time = 2ms\r\n",
        "[fusion]\rthreshold = 8MiB\rcycle_time = 2ms\r",
        "  [ Fusion ] # tuned\n  THRESHOLD : 8 mib\n\t\tCycle-Time = 2 MS  \n",
        "[fusion]\nthreshold = \"8MiB\" ; big\ncycle_time = '2ms'# short\n",
        "[fusion]\nthreshold = 8MiB# big\ncycle_time = 2ms;short = good\n",
        "[fusion]\nthreshold\xc2\xa0=\xc2\xa0“8MiB”\n# cycle_time = 9ms\n[log]\n[fusion]\ncycle_time = 2ms\n",
    };
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        assert_true(load(files[i]));
        assert_string_equal(complaints, "");
        assert_int_equal(config.fusion_threshold, 8 << 20);
        assert_int_equal(config.fusion_cycle_time, 2000000);
    }
}

static void encodings(void **state)
{
    (void)state;
    static const uint16_t utf16[] = u"\ufeff[report]\r\nfile = a.json\r\n";
    assert_true(load("[report]\r\nfile = é字😀.json\r\n"));
    assert_string_equal(config.report_file, "é字😀.json");
    assert_false(load_bytes((const char *)utf16, sizeof utf16 - 2));
    assert_non_null(strstr(complaints, "UTF-16, or not a text file; save it as UTF-8"));
}

static void long_lines_and_paths(void **state)
{
    (void)state;
    char filler[3001] = "", text[10000];
    memset(filler, 'x', sizeof filler - 1);
    snprintf(text, sizeof text, "# %s level = trace\n[report]\nfile = %s ; %s\n", filler, filler, filler);
    assert_true(load(text));
    assert_string_equal(config.report_file, filler);
    assert_true(load("[report]\nfile = run#1;a=b:c.json # note"));
    assert_string_equal(config.report_file, "run#1;a=b:c.json");
    assert_true(load("[report]\nfile = \" a ; b \""));
    assert_string_equal(config.report_file, " a ; b ");
}

static void mistakes_name_the_line_and_a_remedy(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"[fusion]\n\ntreshold = 1MiB",
         ":3: unknown key \"treshold\" in [fusion]; did you mean \"threshold\"?"},
        {"[fusoin]\nthreshold = 1MiB", "unknown section [fusoin]; did you mean [fusion]?"},
        {"[engine]\nthreshold = 1MiB", "did you mean \"threshold\" in [fusion]?"},
        {"threshold = 1MiB", ":1: key \"threshold\" comes before any [section]"},
        {"[log]\nzzz = 1", "the keys are level, summary, timestamps"},
        {"[engine]\ncompression = bf61", "expected none, fp16 or bf16; did you mean \"bf16\"?"},
        {"[fusion]\ncycle_time = 5", "did you mean \"5ms\""},
        {"[fusion] threshold = 1MiB", ":1: text after a section name"},
        {"[fusion\n", ":1: this section name has no closing \"]\""},
        {"[fusion]\n# foo\nthreshold 1MiB", ":3: expected \"key = value\""},
        {"[report]\nfile = \"a", ":2: this value has no closing quote"},
        {"[report]\nfile = a%x", "%r (rank)"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        if (load(cases[i][0]) || !strstr(complaints, cases[i][1]))
            fail_msg("%s\ngave\n%s", cases[i][0], complaints);
    assert_false(load_bytes("[log]\0", 6));
    assert_non_null(strstr(complaints, "not a text file"));
}

static void only_job_keys_come_from_rank_0(void **state)
{
    (void)state;
    int64_t values[HVD_KEY_COUNT];
    assert_true(load("[fusion]\nthreshold = 1\n[log]\nlevel = trace"));
    hvd_config_export(&config, values);
    assert_true(load("[log]\nlevel = debug"));
    hvd_config_import(&config, values);
    assert_int_equal(config.fusion_threshold, 1);
    assert_int_equal(config.log_level, 1);
}

int main(void)
{
    clearenv();
    setenv("_HVDSHIM_SYSTEM_CONFIG", "/dev/null", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(defaults_are_valid_and_print_as_written),
        cmocka_unit_test(quantities),
        cmocka_unit_test(files_as_people_save_them),
        cmocka_unit_test(encodings),
        cmocka_unit_test(long_lines_and_paths),
        cmocka_unit_test(mistakes_name_the_line_and_a_remedy),
        cmocka_unit_test(only_job_keys_come_from_rank_0),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
