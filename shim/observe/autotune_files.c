#include "shim/observe/autotune_files.h"
#include "config/value.h"
#include "shim/base/log.h"
#include "shim/engine/autotune/autotune.h"
#include "shim/observe/output_files.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

#define MARK "# hvdshim tuning file, version "

static char log_path[PATH_MAX], save_path[PATH_MAX];
static int ranks;

static const HvdKey *format(const HvdSetting *setting, int axis, char text[64])
{
    static HvdConfig scratch;
    const HvdKey *key = &hvd_keys[hvd_tuned_keys[axis]];
    memcpy((char *)&scratch + key->offset, &setting->values[axis], sizeof(int64_t));
    hvd_value_format(key, &scratch, text, 64);
    return key;
}

static void log_sample(const HvdSample *sample)
{
    const int64_t *values = sample->setting.values;
    char algorithm[64];
    format(&sample->setting, HVD_BY_ALGORITHM, algorithm);
    FILE *out = fopen(log_path, sample->number == 1 ? "we" : "ae");
    if (out && sample->number == 1)
        fputs("version,sample,warmup,threshold_bytes,cycle_microseconds,algorithm,hierarchical,cache_"
              "capacity,bytes_per_second,percent_of_start\n",
              out);
    if (out)
        fprintf(out, "1,%d,%d,%" PRId64 ",%" PRId64 ",%s,%" PRId64 ",%" PRId64 ",%.0f,%.0f\n", sample->number,
                sample->kind == HVD_SAMPLE_WARMUP, values[HVD_BY_THRESHOLD], values[HVD_BY_CYCLE_TIME] / 1000,
                algorithm, values[HVD_BY_HIERARCHY], values[HVD_BY_CACHE], sample->rate, 100 * sample->score);
    if (!out || fclose(out) != 0) {
        hvd_log(HVD_WARNING, "cannot write the autotune log to %s: %s", log_path, strerror(errno));
        log_path[0] = '\0';
    }
}

static void put_result(FILE *out, const void *context)
{
    const HvdSample *sample = context;
    const char *section = "";
    fprintf(out, MARK "1\n# %s for %d ranks, after %d samples\n",
            sample->kind == HVD_SAMPLE_LAST ? "The result" : "The best so far", ranks, sample->number);
    static const HvdAxis by_section[] = {HVD_BY_THRESHOLD, HVD_BY_CYCLE_TIME, HVD_BY_CACHE, HVD_BY_ALGORITHM,
                                         HVD_BY_HIERARCHY};
    for (int i = 0; i < HVD_AXES; i++) {
        char value[64];
        const HvdKey *key = format(&sample->best, by_section[i], value);
        if (!(sample->axes & 1U << by_section[i]))
            continue;
        if (strcmp(section, key->section) != 0)
            fprintf(out, "\n[%s]\n", section = key->section);
        fprintf(out, "%s = %s\n", key->name, value);
    }
}

static void announce(const HvdSample *sample)
{
    char text[512] = "", value[64];
    for (int axis = 0; axis < HVD_AXES; axis++) {
        const HvdKey *key = format(&sample->best, axis, value);
        size_t used = strlen(text);
        if (sample->axes & 1U << axis)
            snprintf(text + used, sizeof text - used, "%s%s = %s", used ? ", " : "", key->name, value);
    }
    hvd_log(HVD_INFO, "autotune has chosen %s, which scored %.0f%% of the start", text,
            100 * sample->best_score);
}

static void tell(const HvdSample *sample)
{
    if (log_path[0])
        log_sample(sample);
    if (sample->kind == HVD_SAMPLE_NEEDLESS)
        hvd_log(HVD_WARNING,
                "autotune has nothing to tune: the settings that matter to this job's calls are given, "
                "or it makes only blocking calls on one host");
    else if (sample->kind != HVD_SAMPLE_WARMUP && save_path[0] &&
             !hvd_output_write("tuned settings", save_path, put_result, sample))
        save_path[0] = '\0';
    if (sample->kind == HVD_SAMPLE_LAST)
        announce(sample);
}

static bool is_someone_elses(const char *path)
{
    char start[sizeof MARK] = "";
    FILE *in = hvd_output_is_plain(path) ? fopen(path, "re") : NULL;
    bool is_foreign = in && fgets(start, sizeof start, in) && strcmp(start, MARK) != 0;
    if (in)
        fclose(in);
    return is_foreign;
}

void hvd_autotune_start(HvdEngine *engine, const HvdConfig *config, HvdIdentity job)
{
    if (!config->autotune_enabled || job.rank || job.size < 2)
        return;
    if (!engine) {
        hvd_log(HVD_WARNING,
                "autotune has nothing to tune: only routed MPI calls and `distribute` have such settings");
        return;
    }
    ranks = job.size;
    hvd_output_prepare("autotune log", job, config->autotune_log_file, log_path);
    if (hvd_output_prepare("tuned settings", job, config->autotune_save_file, save_path) &&
        is_someone_elses(save_path)) {
        hvd_log(HVD_WARNING,
                "the tuned settings will not be saved: %s exists, and autotune has not written it",
                save_path);
        save_path[0] = '\0';
    }
    hvd_engine_tune(engine, tell);
}
