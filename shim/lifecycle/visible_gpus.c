#include "shim/lifecycle/visible_gpus.h"
#include "shim/base/env.h"
#include "shim/base/log.h"
#include "shim/base/symbol.h"
#include "shim/lifecycle/gpu_list.h"

#include <ctype.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* `bound`, a colon, and the job's list. */
#define JOB_VARIABLE "_HVDSHIM_GPUS"

static HvdIdentity place; /* on the host; a size of 0 leaves the variable alone */
static HvdGpuList job;
static long bound; /* no GPU of the host has this number, or a higher one */
static atomic_bool shows_all;

/* The driver stops at the first invalid entry. But it also takes a limited number of MIG instances, and
 * refuses a list that repeats a GPU. A rank needs only its own entry, so the rest are tried one by one. */
static void keep_usable(HvdGpuList *list, const char *text, int wanted)
{
    HvdGpuList found;
    if (!list->count || hvd_gpu_probe(text, &found) != HVD_DRIVER_ANSWERED)
        return;
    int usable = found.count;
    while (usable < wanted && usable < list->count &&
           hvd_gpu_probe(list->names[usable], &found) == HVD_DRIVER_ANSWERED && found.count)
        usable++;
    if (usable < list->count)
        list->count = usable;
    if (!usable) /* or its later entries would pass for the program's choice */
        hvd_env_set(HVD_VISIBLE_GPUS, "-1");
}

/* For a driver that cannot be asked, such as one that only the framework's own search path leads to. */
static void count_device_files(HvdGpuList *list)
{
    glob_t files = {0};
    char name[HVD_GPU_NAME_BYTES];
    glob("/dev/nvidia[0-9]*", 0, NULL, &files);
    for (size_t i = 0; i < files.gl_pathc; i++) {
        snprintf(name, sizeof name, "%zu", i);
        hvd_gpu_list_add(list, name);
    }
    globfree(&files);
}

/* Returns false if the host has no GPU, and nobody has named one. */
static bool find_gpus(HvdIdentity host)
{
    const char *given = getenv(HVD_VISIBLE_GPUS);
    bound = HVD_MOST_DEVICES;
    if (given) {
        hvd_gpu_list_read(&job, given);
        keep_usable(&job, given, host.size);
        return true;
    }
    HvdDriverState driver = hvd_gpu_probe(NULL, &job);
    if (driver != HVD_DRIVER_ANSWERED)
        count_device_files(&job);
    if (driver == HVD_DRIVER_SILENT && !job.count) {
        hvd_log(HVD_WARNING,
                "the CUDA driver does not say how many GPUs it has, so this rank takes the first; "
                "list them in " HVD_VISIBLE_GPUS);
        hvd_gpu_list_add(&job, "0");
        return true;
    }
    bound = job.count;
    return job.count;
}

void hvd_gpus_share(HvdIdentity host)
{
    char text[HVD_GPU_LIST_BYTES];
    if (!find_gpus(host))
        return;
    hvd_gpu_list_write(&job, text);
    hvd_env_set(JOB_VARIABLE, "%ld:%s", bound, text);
    if (job.count)
        hvd_env_set(HVD_VISIBLE_GPUS, "%s", job.names[host.rank % job.count]);
    /* TensorFlow would take all of a GPU's memory for the first rank that comes. */
    if (host.size > job.count && !hvd_env("TF_FORCE_GPU_ALLOW_GROWTH"))
        hvd_env_set("TF_FORCE_GPU_ALLOW_GROWTH", "true");
    place = host;
}

void hvd_gpus_inherit(HvdIdentity host)
{
    const char *text = hvd_env(JOB_VARIABLE);
    if (!text || !strchr(text, ':') || host.rank < 0 || host.size < 1)
        return;
    bound = strtol(text, NULL, 10);
    hvd_gpu_list_read(&job, strchr(text, ':') + 1);
    place = host;
}

static bool is_mig_instance(const char *name)
{
    return !strncmp(name, "MIG-", 4);
}

static bool may_exist(const char *name)
{
    return isdigit((unsigned char)*name) ? strtol(name, NULL, 10) < bound
                                         : is_mig_instance(name) || !strncmp(name, "GPU-", 4);
}

/* Finds the GPUs that the ranks divide among them: none if the program hides all, those that it names if the
 * job has them and they suffice, and otherwise the job's. The entry that hvd_gpus_share has set is too few
 * for several ranks, so it needs no case of its own. */
static void find_pool(const char *value, HvdGpuList *pool)
{
    HvdGpuList named;
    hvd_gpu_list_read(&named, value ? value : "");
    pool->count = 0;
    int valid = 0;
    for (; valid < named.count && may_exist(named.names[valid]); valid++)
        if (!job.count || hvd_gpu_list_has(&job, named.names[valid]))
            hvd_gpu_list_add(pool, named.names[valid]);
    if ((valid || !value) && job.count && pool->count < place.size)
        *pool = job;
}

/* Like libc's, the strings are never freed, because any thread may still read one. */
static char *lasting_copy(const char *text)
{
    static char *_Atomic latest;
    char *copy = latest;
    if (!copy || strcmp(copy, text) != 0)
        latest = copy = strdup(text);
    return copy;
}

/* Not inlined, so that reading any other variable takes no stack for the lists. */
__attribute__((noinline)) static char *translate(char *value)
{
    HvdGpuList pool, seen = {0};
    char text[HVD_GPU_LIST_BYTES];
    find_pool(value, &pool);
    if (!pool.count)
        return value ? value : "";
    for (int i = 0; i < pool.count; i++)
        hvd_gpu_list_add(&seen, pool.names[(place.rank + i) % pool.count]);
    for (int i = 0; i < job.count; i++)
        hvd_gpu_list_add(&seen, job.names[i]);
    if (!shows_all || is_mig_instance(seen.names[0]))
        seen.count = 1;
    hvd_gpu_list_write(&seen, text);
    return lasting_copy(text);
}

char *hvd_gpus_translate(const char *name, char *value)
{
    return place.size && !strcmp(name, HVD_VISIBLE_GPUS) ? translate(value) : value;
}

static bool has_driver_started(void)
{
    return hvd_library_loaded("libcuda.so") && hvd_cuda_load() && hvd_cuda.device(&(int){0}, 0) == CUDA_OK;
}

int hvd_gpus_show_all(void)
{
    if (place.size && !has_driver_started())
        shows_all = true;
    return place.size > 0;
}

const char *hvd_gpus_visible(void)
{
    return getenv(HVD_VISIBLE_GPUS);
}
