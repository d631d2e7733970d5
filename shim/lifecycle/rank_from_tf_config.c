/* Reads a process's rank from TensorFlow's TF_CONFIG. Its addresses only name the job: nothing listens. */
#include "shim/base/digest.h"
#include "shim/base/env.h"
#include "shim/base/json_reader.h"
#include "shim/base/log.h"
#include "shim/lifecycle/startup.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_WORKERS = 1024, MOST_BYTES = 100000 };

typedef struct {
    const char *text;
    size_t length;
} Word;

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

/* Hashes an address's host. All the usual names of this host give 0. */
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

/* Adds the tasks of one type to the job. */
static const char *add_tasks(const char *list, int *size, uint64_t *key, uint64_t *host)
{
    if (list && *list != '[')
        return "must list each type's addresses, as in \"worker\": [\"localhost:2222\", \"localhost:2223\"]";
    for (const char *item = hvd_json_first(list); item; item = hvd_json_next(item), ++*size) {
        Word address = word_at(item);
        if (!address.text)
            return "has an address that is not a string";
        if (*size == MOST_WORKERS)
            return "has more than 1024 workers";
        if (*size && host_of(address) != *host)
            return "has workers on several hosts, and ranks there meet through MPI; start them with mpirun";
        *host = host_of(address);
        *key = hvd_digest(*key, address.text, address.length);
    }
    return NULL;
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

const char *hvd_tf_config_read(const char *text, bool needed, HvdIdentity *job, uint64_t *key)
{
    static const char *const types[] = {"chief", "master", "worker"};
    *job = (HvdIdentity){0, 1};
    if (strlen(text) > MOST_BYTES)
        return "has more than 100,000 bytes";
    const char *end = hvd_json_end(text);
    if (!end || *end)
        return "is not valid JSON";
    const char *cluster = hvd_json_member(text, "cluster"), *task = hvd_json_member(text, "task");
    Word type = word_at(hvd_json_member(task, "type"));
    if ((!cluster && !task && !needed) || is(type, "evaluator") || is(type, "ps"))
        return NULL;
    uint64_t host = 0;
    long index = index_of(task);
    *job = (HvdIdentity){-1, 0};
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        int before = job->size;
        const char *why = add_tasks(hvd_json_member(cluster, types[i]), &job->size, key, &host);
        if (why)
            return why;
        if (is(type, types[i]) && index >= 0 && index < job->size - before)
            job->rank = before + (int)index;
    }
    if (!job->size)
        return "has no \"cluster\" with a \"chief\" or a \"worker\"; correct it, or give the number of ranks "
               "with -np";
    if (job->rank < 0)
        return "has a task that is not in its cluster; it needs the type and the index of a chief, a worker "
               "or an evaluator";
    return NULL;
}

bool hvd_tf_config_find(bool needed, HvdIdentity *job, uint64_t *key)
{
    const char *text = hvd_env("TF_CONFIG"), *why = text ? hvd_tf_config_read(text, needed, job, key) : NULL;
    if (why) {
        hvd_log(HVD_FATAL, "TF_CONFIG %s", why);
        _exit(HVD_EXIT_BAD_SETTINGS);
    }
    return text && job->size > 1;
}
