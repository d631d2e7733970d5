/* A file is refused with a reason, or gives values that read back the same. */
#include "config/value.h"
#include "tests/fuzz/input.h"

static void count(void *errors, bool is_error, const char *message)
{
    assert(*message);
    *(int *)errors += is_error;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static HvdConfig config, again;
    static HvdOrigins origins;
    int errors = 0;
    HvdConfigRequest request = {as_file(data, size), &origins, count, .context = &errors};
    bool valid = hvd_config_load(&config, &request);
    assert(valid == !errors);
    for (const HvdKey *key = hvd_keys; key < hvd_keys + HVD_KEY_COUNT; key++) {
        char text[PATH_MAX], why[HVD_WHY_MAX];
        if (!config.given[key - hvd_keys])
            continue;
        hvd_value_format(key, &config, text, sizeof text);
        valid = hvd_value_parse(key, text, &again, why);
        const char *first = (char *)&config + key->offset, *second = (char *)&again + key->offset;
        assert(valid &&
               (hvd_key_is_text(key) ? strcmp(first, second) : memcmp(first, second, sizeof(int64_t))) == 0);
    }
    return 0;
}
