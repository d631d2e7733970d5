/* Every rank condenses its tensors, so that all ranks lose the same time. Only rank 0 writes the records,
 * since the consistency check already holds the others to rank 0's weights. */
#include "shim/distribute/verify/recorder.h"
#include "shim/base/clock.h"
#include "shim/base/env.h"
#include "shim/distribute/internal.h"
#include "shim/job/launcher_env.h"
#include "shim/kernel/kernel.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <unistd.h>

#define TIME_FOR_OTHER_RANKS (60 * HVD_SECOND)

enum { MOST_BYTES = 512 << 20, CHUNK = 1024, PATH_BYTES = PATH_MAX + 32 };

/* The bits of a float that each 16-bit type lacks. If ENOUGH_VALUES all lack them, that is no accident. */
enum { BEYOND_BF16 = 0xffff, BEYOND_F16 = 0x1fff, ENOUGH_VALUES = 32 };

static struct {
    int64_t step, bytes;
    int64_t resumed, elapsed;
    int tensors; /* the file, on rank 0 during a step */
    int error;
    bool is_in_step;
} recorder = {.tensors = -1};

int hvd_recorder_is_on(void)
{
    return hvd_env(HVD_RECORDING_VARIABLE) != NULL;
}

static const char *rank_file(int rank, char path[PATH_BYTES])
{
    snprintf(path, PATH_BYTES, "%s/" HVD_RANK_FILE "%d", hvd_env(HVD_RECORDING_VARIABLE), rank);
    return path;
}

static void put(int fd, const void *data, size_t bytes)
{
    errno = ENOSPC; /* for a short write */
    if (!recorder.error && write(fd, data, bytes) != (ssize_t)bytes)
        recorder.error = errno;
}

static int open_file(const char *path, int manner)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | manner, 0600);
    if (fd < 0)
        recorder.error = errno;
    return fd;
}

static int check_files(void)
{
    if (!recorder.error)
        return 0;
    char why[PATH_MAX + 256];
    snprintf(why, sizeof why, "cannot record in %s: %s; set %s in [files] to a folder %s",
             hvd_env(HVD_RECORDING_VARIABLE), strerror(recorder.error),
             hvd_ranks_on_one_host() ? "scratch_dir" : "journal_dir",
             hvd_ranks_on_one_host() ? "with room" : "that all hosts share");
    return hvd_distribute_refuse(why);
}

void hvd_recorder_begin(void)
{
    recorder.elapsed += recorder.step ? hvd_now() - recorder.resumed : 0;
}

/* Called for a pass's first tensor, so a pass that reaches no model, as for a saliency map, is no step. */
static void open_step(void)
{
    recorder.is_in_step = true;
    recorder.step++;
    if (hvd_rank_context.job.rank)
        return;
    dprintf(STDOUT_FILENO, HVD_STEP_MARK);
    dprintf(STDERR_FILENO, HVD_STEP_MARK);
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "%s/" HVD_TENSORS_FILE, hvd_env(HVD_RECORDING_VARIABLE));
    recorder.tensors = open_file(path, O_APPEND);
}

static void widen(double *out, const void *data, HvdType type, size_t count)
{
    float floats[CHUNK];
    if (hvd_type_is_half(type)) {
        hvd_kernel_widen(&hvd_kernels_portable, type, floats, data, count);
        data = floats;
        type = HVD_F32;
    }
#define FROM(enumerator, Type)                                 \
    for (size_t i = 0; type == (enumerator) && i < count; i++) \
    out[i] = (double)((const Type *)data)[i]
    FROM(HVD_F32, float);
    FROM(HVD_F64, double);
    FROM(HVD_I8, int8_t);
    FROM(HVD_U8, uint8_t);
    FROM(HVD_I16, int16_t);
    FROM(HVD_I32, int32_t);
    FROM(HVD_I64, int64_t);
#undef FROM
}

/* Picks an index in each of HVD_RECORD_SAMPLES equal stretches, at a hashed offset that no stride matches. */
static int64_t sampled_index(int64_t number, int64_t count)
{
    if (count <= HVD_RECORD_SAMPLES)
        return number;
    int64_t first = number * count / HVD_RECORD_SAMPLES, end = (number + 1) * count / HVD_RECORD_SAMPLES;
    return first + (int64_t)(hvd_mix(0, (uint64_t)number) % (uint64_t)(end - first));
}

static void condense(HvdTensorRecord *record, const char *data, HvdType type)
{
    double values[CHUNK] = {0};
    int64_t sampled = 0, next = sampled_index(0, record->count);
    for (int64_t index = 0; index < record->count; index++) {
        if (index % CHUNK == 0)
            widen(values, data + (size_t)index * hvd_type_size(type), type,
                  (size_t)MIN(CHUNK, record->count - index));
        bool is_finite = isfinite(values[index % CHUNK]);
        double value = is_finite ? values[index % CHUNK] : 0;
        uint64_t hash = hvd_mix(1, (uint64_t)index);
        record->not_finite += !is_finite;
        record->squares += value * value;
        record->buckets[hash / 2 % HVD_RECORD_BUCKETS] += value * (1 - 2 * (double)(hash % 2));
        if (index == next && sampled < HVD_RECORD_SAMPLES) {
            record->samples[sampled++] = value;
            next = sampled_index(sampled, record->count);
        }
    }
}

/* Under mixed precision a float32 gradient was computed in 16 bits, and its own bits show that. */
static HvdPrecision precision_of(const HvdTensorRecord *record, HvdType type)
{
    if (type != HVD_F32)
        return type == HVD_BF16  ? HVD_PRECISION_BF16
               : type == HVD_F16 ? HVD_PRECISION_F16
                                 : HVD_PRECISION_F64;
    uint32_t used = 0, before = 0;
    int changes = 0;
    for (int i = 0; record->kind == HVD_RECORD_GRADIENT && i < HVD_RECORD_SAMPLES; i++) {
        uint32_t bits = 0;
        memcpy(&bits, &(float){(float)record->samples[i]}, sizeof bits);
        used |= bits;
        changes += bits && bits != before;
        before = bits;
    }
    /* Small whole numbers and their halves are exact in any type, and do not need even bf16's last bit. */
    if (changes < ENOUGH_VALUES || used & BEYOND_F16 || !(used & (BEYOND_BF16 << 1 | 1)))
        return HVD_PRECISION_F32;
    return used & BEYOND_BF16 ? HVD_PRECISION_F16 : HVD_PRECISION_BF16;
}

void hvd_recorder_add(const char *name, int64_t kind, const HvdArray *array)
{
    if (!recorder.is_in_step)
        open_step();
    HvdType type = hvd_array_type(array);
    HvdTensorRecord record = {
        .step = recorder.step, .kind = kind, .count = array->count, .elapsed = recorder.elapsed};
    if (type == HVD_C64 || type == HVD_C128) {
        type = type == HVD_C64 ? HVD_F32 : HVD_F64;
        record.count *= 2;
    }
    size_t length = strlen(name); /* a long name is told from its neighbours by its end */
    stpcpy(record.name, name + length - MIN(length, sizeof record.name - 1));
    condense(&record, array->data, type);
    record.precision = precision_of(&record, type);
    recorder.bytes += sizeof record;
    if (recorder.tensors >= 0)
        put(recorder.tensors, &record, sizeof record);
}

static void write_rank_record(HvdRunState state)
{
    char path[PATH_BYTES];
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    HvdRankRecord record = {state, usage.ru_maxrss * 1024, hvd_training_divided_share(&hvd_training)};
    int fd = open_file(rank_file(hvd_rank_context.job.rank, path), 0);
    put(fd, &record, sizeof record);
    close(fd);
}

static bool has_stopped(int rank)
{
    char path[PATH_BYTES];
    HvdRankRecord record = {0};
    int fd = open(rank_file(rank, path), O_RDONLY | O_CLOEXEC);
    (void)!read(fd, &record, sizeof record);
    close(fd);
    return record.state != HVD_RUN_GOES_ON;
}

/* Ends the rank, after waiting for the others, which may still need it for their own pass. The rank agent
 * then ends all of the rank's processes, so that neither a wrapper nor a loader's workers go on. */
static _Noreturn void stop(void)
{
    hvd_advise();
    int64_t deadline = hvd_now() + TIME_FOR_OTHER_RANKS;
    for (int rank = 0; rank < hvd_rank_context.job.size; rank++)
        while (!has_stopped(rank) && hvd_now() < deadline)
            nanosleep(&(struct timespec){0, 5 * HVD_MILLISECOND}, NULL);
    int agent = hvd_env_number(HVD_AGENT_VARIABLE);
    signal(SIGTERM, SIG_DFL);
    if (agent > 1 && kill(agent, HVD_SIGNAL_STOP) == 0 && agent != getppid())
        for (;;)
            pause();
    _exit(EXIT_SUCCESS);
}

static int close_step(void)
{
    recorder.is_in_step = false;
    recorder.elapsed = 0;
    if (recorder.tensors >= 0 && close(recorder.tensors) != 0)
        recorder.error = errno;
    recorder.tensors = -1;
    HvdRunState state = HVD_RUN_GOES_ON;
    if (recorder.step > hvd_env_number(HVD_STEPS_VARIABLE))
        state = HVD_RUN_HAS_ALL_STEPS;
    else if (recorder.step > 1 && recorder.bytes + recorder.bytes / recorder.step > MOST_BYTES)
        state = HVD_RUN_IS_FULL;
    write_rank_record(state);
    if (check_files() < 0)
        return -1;
    if (state != HVD_RUN_GOES_ON)
        stop();
    return 0;
}

int hvd_recorder_end(void)
{
    int result = recorder.is_in_step ? close_step() : 0;
    recorder.resumed = hvd_now();
    return result;
}
