/* Who a process is, according to TensorFlow's TF_CONFIG. Its addresses only name the job: nothing listens. */
#include "shim/base/digest.h"
#include "shim/base/json.h"
#include "shim/base/log.h"
#include "shim/base/variable.h"
#include "shim/lifecycle/startup.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_WORKERS = 1024 };

typedef struct {
    const char *text;
    size_t length;
} Word;

static _Noreturn void refuse(const char *why)
{
    hvd_log(HVD_FATAL, "TF_CONFIG %s", why);
    _exit(HVD_EXIT_BAD_SETTINGS);
}

static Word word_at(const char *value)
{
    Word word = {0};
    word.text = hvd_json_text(value, &word.length);
    return word;
}

static bool is(Word word, const char *text)
{
    return word.text && word.length == strlen(text) && !memcmp(word.text, text, word.length);
}

/* All the usual names of this host give the same number. */
static uint64_t host_of(Word address)
{
    char own[HOST_NAME_MAX + 1] = "";
    gethostname(own, sizeof own - 1);
    const char *colon = memrchr(address.text, ':', address.length);
    Word host = {address.text, colon ? (size_t)(colon - address.text) : address.length};
    bool is_here = is(host, own) || is(host, "localhost") || is(host, "[::1]") || is(host, "0.0.0.0") ||
                   !strncmp(host.text, "127.", strlen("127."));
    return is_here ? 0 : hvd_digest(0, host.text, host.length);
}

/* Adds the tasks of one type to the job, and returns how many those are. */
static int add_tasks(const char *list, int before, uint64_t *key, uint64_t *host)
{
    int count = 0;
    if (list && *list != '[')
        refuse("must list each type's addresses, as in \"worker\": [\"localhost:2222\", \"localhost:2223\"]");
    for (const char *item; (item = hvd_json_item(list, (size_t)count)); count++) {
        Word address = word_at(item);
        if (!address.text)
            refuse("has an address that is not a string");
        if (before + count == MOST_WORKERS)
            refuse("has more than 1024 workers");
        if (before + count && host_of(address) != *host)
            refuse("has workers on several hosts, and ranks there meet through MPI; start them with mpirun");
        *host = host_of(address);
        *key = hvd_digest(*key, address.text, address.length);
    }
    return count;
}

static long index_of(const char *task)
{
    const char *value = hvd_json_member(task, "index");
    if (!value)
        return 0;
    char *end = NULL;
    value += *value == '"';
    long index = strtol(value, &end, 10);
    return end == value || *end == '.' ? -1 : index;
}

bool hvd_tf_config_find(bool needed, HvdIdentity *job, uint64_t *key)
{
    static const char *const types[] = {"chief", "master", "worker"};
    const char *config = hvd_variable("TF_CONFIG"), *end = hvd_json_end(config);
    if (!config)
        return false;
    if (!end || *end)
        refuse("is not valid JSON");
    const char *cluster = hvd_json_member(config, "cluster"), *task = hvd_json_member(config, "task");
    Word type = word_at(hvd_json_member(task, "type"));
    if ((!cluster && !task && !needed) || is(type, "evaluator") || is(type, "ps"))
        return false;
    uint64_t host = 0;
    long index = index_of(task);
    *job = (HvdIdentity){-1, 0};
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        int count = add_tasks(hvd_json_member(cluster, types[i]), job->size, key, &host);
        if (is(type, types[i]) && index >= 0 && index < count)
            job->rank = job->size + (int)index;
        job->size += count;
    }
    if (!job->size)
        refuse("has no \"cluster\" with a \"chief\" or a \"worker\"; correct it, or give the number of ranks "
               "with -np");
    if (job->rank < 0)
        refuse("has a task that is not in its cluster; it needs the type and the index of a chief, a worker "
               "or an evaluator");
    return job->size > 1;
}
