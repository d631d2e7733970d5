/* Asks the CUDA driver for its GPUs. The files in /dev cannot tell: a device cgroup forbids some of them,
 * WSL2 has none, and one may stand for several MIG instances. Another process asks, because CUDA does not
 * survive a fork, and reads CUDA_VISIBLE_DEVICES only once. */
#include "shim/base/env.h"
#include "shim/base/proc_info.h"
#include "shim/lifecycle/gpu_list.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/wait.h>
#include <unistd.h>

/* A driver may take seconds to wake each GPU. */
enum { LIMIT_MS = 30000 };

/* Of the two functions for a UUID, the first version gives the card's, and the second the MIG instance's. */
static void name_gpu(void *driver, int ordinal, char name[HVD_GPU_NAME_BYTES])
{
    CuResult (*get)(int *, int) = dlsym(driver, "cuDeviceGet");
    CuResult (*of_card)(void *, int) = dlsym(driver, "cuDeviceGetUuid");
    CuResult (*of_instance)(void *, int) = dlsym(driver, "cuDeviceGetUuid_v2");
    unsigned char card[HVD_UUID_BYTES], instance[HVD_UUID_BYTES];
    int device;
    snprintf(name, HVD_GPU_NAME_BYTES, "%d", ordinal);
    if (!get || !of_card || !of_instance || get(&device, ordinal) != CUDA_OK ||
        of_card(card, device) != CUDA_OK || of_instance(instance, device) != CUDA_OK ||
        !memcmp(card, instance, sizeof card))
        return;
    name = stpcpy(name, "MIG");
    for (int i = 0; i < HVD_UUID_BYTES; i++)
        name +=
            sprintf(name, "%s%02x", i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-" : "", instance[i]);
}

static bool ask_driver(const char *visible, HvdGpuList *found)
{
    if (visible)
        hvd_env_set(HVD_VISIBLE_GPUS, "%s", visible);
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
    CuResult (*start)(unsigned) = driver ? dlsym(driver, "cuInit") : NULL;
    CuResult (*get_count)(int *) = driver ? dlsym(driver, "cuDeviceGetCount") : NULL;
    if (!start || !get_count)
        return false;
    CuResult result = start(0);
    int count = 0;
    if (result != CUDA_OK || get_count(&count) != CUDA_OK)
        return result == CUDA_NO_DEVICE || result == CUDA_INVALID_DEVICE;
    for (; found->count < MIN(count, HVD_MOST_DEVICES); found->count++)
        name_gpu(driver, found->count, found->names[found->count]);
    return true;
}

/* The probe is a grandchild, so that nobody has to wait for one that hangs in the driver. It writes a byte
 * to `done` once `found` is complete. */
static void start_probe(const char *visible, HvdGpuList *found, int done, int limit_ms)
{
    pid_t middle = fork();
    if (middle == 0) {
        if (fork() == 0) {
            hvd_close_all_but((int[]){STDERR_FILENO, done}, 2);
            alarm((unsigned)limit_ms / 1000 + 2);
            _exit(!ask_driver(visible, found) || write(done, "", 1) != 1);
        }
        _exit(EXIT_SUCCESS);
    }
    if (middle > 0)
        waitpid(middle, NULL, 0);
}

HvdDriverState hvd_gpu_probe(const char *visible, HvdGpuList *found)
{
    int asked = hvd_env_number("_HVDSHIM_DRIVER_LIMIT_MS"), limit_ms = asked > 0 ? asked : LIMIT_MS, ends[2];
    HvdDriverState state = HVD_DRIVER_UNUSABLE;
    found->count = 0;
    HvdGpuList *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED)
        return state;
    if (pipe2(ends, O_CLOEXEC) == 0) {
        start_probe(visible, shared, ends[1], limit_ms);
        close(ends[1]);
        if (TEMP_FAILURE_RETRY(poll(&(struct pollfd){ends[0], POLLIN, 0}, 1, limit_ms)) <= 0) {
            state = HVD_DRIVER_SILENT;
        } else if (read(ends[0], &(char){0}, 1) == 1) {
            state = HVD_DRIVER_ANSWERED;
            *found = *shared;
        }
        close(ends[0]);
    }
    munmap(shared, sizeof *shared);
    return state;
}
