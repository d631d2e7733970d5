/* Finds the versions of MPI, NCCL and the CUDA driver. The shim's own bindings judge if they are usable. */
#include "launch/doctor/doctor.h"
#include "shim/bindings/cuda.h"
#include "shim/bindings/mpi.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *name;
    HvdLibraryKind kind;
} Question;

/* MPI allows asking for the library's version before MPI_Init. */
static void describe_mpi(void)
{
    if (hvd_mpi_resolve())
        puts("usable yes");
    const char *text = hvd_mpi.version;
    printf("%s %s\n", *text ? "version" : "remark", *text ? text : "it does not tell its version");
}

static void describe_nccl(void *handle)
{
    int (*get)(int *) = dlsym(handle, "ncclGetVersion"), code = 0;
    if (!get || get(&code) != 0) {
        puts("remark it does not tell its version");
        return;
    }
    int major = code < 10000 ? 1000 : 10000; /* the code grew by a digit in 2.9 */
    printf("usable yes\nversion %d.%d.%d\n", code / major, code % major / 100, code % 100);
}

static void describe_gpus(void *handle)
{
    int (*start)(unsigned) = dlsym(handle, "cuInit");
    int (*get_count)(int *) = dlsym(handle, "cuDeviceGetCount");
    int (*get_name)(char *, int, int) = dlsym(handle, "cuDeviceGetName");
    int count = 0, error = start && get_count ? start(0) : -1;
    if (error || (error = get_count(&count))) {
        const char *name = NULL;
        hvd_cuda.error_name((CuResult)error, &name);
        printf("remark no GPU: %s\n", name ? name : "the driver does not start");
        return;
    }
    char last[128] = "";
    printf("usable yes\nremark %d GPU%s", count, count == 1 ? "" : "s");
    for (int i = 0, device; get_name && i < count; i++) {
        char name[sizeof last] = "";
        if (hvd_cuda.device(&device, i) != CUDA_OK || get_name(name, sizeof name - 1, device) != 0 ||
            !strcmp(name, last))
            continue;
        printf("%s %s", *last ? "," : ":", name);
        memcpy(last, name, sizeof last);
    }
    putchar('\n');
}

static void describe_cuda(void *handle)
{
    int (*get)(int *) = dlsym(handle, "cuDriverGetVersion"), code = 0;
    if (get && get(&code) == 0)
        printf("version %d.%d\n", code / 1000, code % 1000 / 10);
    fflush(stdout);
    if (hvd_cuda_load())
        describe_gpus(handle);
    else
        puts("remark the shim needs a driver for CUDA 11.4 or later");
}

static void load(const void *argument)
{
    const Question *question = argument;
    void *handle = dlopen(question->name, RTLD_LAZY | RTLD_GLOBAL);
    struct link_map *map;
    if (!handle || dlinfo(handle, RTLD_DI_LINKMAP, &map) != 0) {
        const char *error = dlerror();
        /* If only a dependency is missing, the message begins with the dependency's name. */
        bool absent =
            !strncmp(error, question->name, strlen(question->name)) && strstr(error, "No such file");
        printf("\n%s %s\n", absent ? "absent" : "remark", error);
        return;
    }
    printf("\npath %s\n", map->l_name);
    fflush(stdout);
    if (question->kind == HVD_LIBRARY_MPI)
        describe_mpi();
    else if (question->kind == HVD_LIBRARY_NCCL)
        describe_nccl(handle);
    else if (question->kind == HVD_LIBRARY_CUDA)
        describe_cuda(handle);
    else
        puts("usable yes");
}

void hvd_probe_library(HvdLibrary *library, HvdLibraryKind kind, const char *name)
{
    static HvdAnswer answer;
    bool ended = hvd_ask(&answer, load, &(Question){name, kind});
    const char *path = hvd_fact(&answer, "path"), *version = hvd_fact(&answer, "version");
    const char *remark = ended ? hvd_fact(&answer, "remark") : answer.failure;
    *library =
        (HvdLibrary){.found = !hvd_fact(&answer, "absent"), .usable = ended && hvd_fact(&answer, "usable")};
    if (!path || !realpath(path, library->path))
        snprintf(library->path, sizeof library->path, "%s", name);
    snprintf(library->version, sizeof library->version, "%s", version ? version : "");
    snprintf(library->remark, sizeof library->remark, "%s", remark ? remark : "");
}
