/* The GPUs that a process finds, by the rules that NVIDIA documents for CUDA_VISIBLE_DEVICES.
 *
 * MOCK_GPUS    how many the host has. Without it there are 8, and no two processes share one.
 * MOCK_GPU     puts every process on the same one.
 * MOCK_MIG     makes them MIG instances of one card, of which a process finds only one.
 * MOCK_DRIVER  "hangs" or "crashes" when it starts. */
#include "tests/mocks/gpu/driver.h"

#include <ctype.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int visible[DEVICES], visible_count;

static CUuuid uuid_of(int gpu)
{
    CUuuid uuid = {0};
    snprintf(uuid.bytes, sizeof uuid.bytes, "%d-%d", gpu,
             getenv("MOCK_GPU") || getenv("MOCK_GPUS") ? 0 : (int)getpid());
    return uuid;
}

/* A UUID may be cut short. */
static bool has_name(int gpu, const char *entry, size_t length)
{
    char name[64], *end = stpcpy(name, getenv("MOCK_MIG") ? "MIG" : "GPU");
    CUuuid uuid = uuid_of(gpu);
    for (int i = 0; i < 16; i++)
        end += sprintf(end, i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-%02x" : "%02x", uuid.bytes[i]);
    return length > 4 && !strncmp(name, entry, length);
}

/* -1 for an invalid entry. A number counts cards. */
static int gpu_named(const char *entry, int gpus)
{
    entry += strspn(entry, " ");
    if (isdigit(*entry)) {
        long number = strtol(entry, NULL, 10);
        return number < gpus && !(number && getenv("MOCK_MIG")) ? (int)number : -1;
    }
    for (int gpu = 0; gpu < gpus; gpu++)
        if (has_name(gpu, entry, strcspn(entry, ",")))
            return gpu;
    return -1;
}

CUresult mock_find_devices(void)
{
    const char *list = getenv("CUDA_VISIBLE_DEVICES"), *fault = getenv("MOCK_DRIVER"),
               *had = getenv("MOCK_GPUS");
    int gpus = had ? (int)strtol(had, NULL, 10) : DEVICES, count = 0;
    if (fault)
        raise(strcmp(fault, "hangs") ? SIGKILL : SIGSTOP);
    for (; !list && count < gpus; count++)
        visible[count] = count;
    for (int gpu; list && (gpu = gpu_named(list, gpus)) >= 0;) {
        for (int i = 0; i < count; i++)
            if (visible[i] == gpu)
                return CUDA_ERROR_INVALID_DEVICE;
        visible[count++] = gpu;
        list = strchr(list, ',') ? strchr(list, ',') + 1 : NULL;
    }
    visible_count = count && getenv("MOCK_MIG") ? 1 : count;
    return count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int *count)
{
    *count = visible_count;
    return visible_count ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    *device = ordinal;
    return !visible_count                            ? CUDA_ERROR_NOT_INITIALIZED
           : ordinal >= 0 && ordinal < visible_count ? CUDA_SUCCESS
                                                     : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device)
{
    CUresult result = cuDeviceGet(&device, device);
    if (result == CUDA_SUCCESS)
        *uuid = uuid_of(getenv("MOCK_GPU") ? device : visible[device]);
    return result;
}

/* The first version, which knows nothing of MIG instances. */
CUresult uuid_of_card(CUuuid *uuid, CUdevice device) __asm__("cuDeviceGetUuid");
CUresult uuid_of_card(CUuuid *uuid, CUdevice device)
{
    CUresult result = cuDeviceGetUuid(uuid, device);
    if (getenv("MOCK_MIG"))
        *uuid = (CUuuid){"card"};
    return result;
}
