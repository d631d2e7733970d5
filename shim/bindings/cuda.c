#include "shim/bindings/cuda.h"
#include "shim/base/log.h"

#include <dlfcn.h>
#include <pthread.h>

HvdCuda hvd_cuda;

static bool loaded;

static void load(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
    loaded = driver;
#define LOOK_UP(field, symbol, parameters) loaded = loaded && (hvd_cuda.field = dlsym(driver, #symbol));
    HVD_CUDA_FUNCTIONS(LOOK_UP)
    if (!loaded)
        hvd_log(HVD_INFO, "there is no CUDA driver of version 11.4 or later: %s", dlerror());
}

bool hvd_cuda_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return loaded;
}

bool hvd_cuda_check(CuResult result, const char *call)
{
    const char *name = NULL;
    if (result == CUDA_OK)
        return true;
    hvd_cuda.error_name(result, &name);
    hvd_log(HVD_ERROR, "the CUDA driver has answered \"%s\" with %s (%u)", call, name ? name : "an error",
            result);
    return false;
}

CuContext hvd_cuda_context(int ordinal)
{
    static _Atomic(CuContext) contexts[HVD_MOST_DEVICES];
    CuContext context = NULL;
    int device;
    if (ordinal < 0 || ordinal >= HVD_MOST_DEVICES)
        return NULL;
    if (!contexts[ordinal] && hvd_cuda_load() && HVD_CUDA(device, &device, ordinal) &&
        HVD_CUDA(retain, &context, device))
        contexts[ordinal] = context;
    return contexts[ordinal];
}

HvdCudaScope hvd_cuda_enter(CuContext context)
{
    HvdCudaScope scope = {context && hvd_cuda.push(context) == CUDA_OK, CUDA_CAPTURE_RELAXED};
    if (scope.entered)
        hvd_cuda.capture_mode(&scope.capture_mode);
    return scope;
}

void hvd_cuda_leave(HvdCudaScope *scope)
{
    if (!scope->entered)
        return;
    hvd_cuda.capture_mode(&scope->capture_mode);
    hvd_cuda.pop(&(CuContext){NULL});
}

bool hvd_cuda_order(CuStream stream, CuStream waiter, CuEvent event)
{
    return stream == waiter ||
           (HVD_CUDA(event_record, event, stream) && HVD_CUDA(stream_wait, waiter, event, 0));
}

bool hvd_cuda_side_stream(CuStream *stream)
{
    int least, greatest;
    return HVD_CUDA(priorities, &least, &greatest) &&
           HVD_CUDA(stream_create, stream, CUDA_NON_BLOCKING, greatest);
}

int hvd_cuda_holder(const void *memory)
{
    unsigned asked[] = {CUDA_MEMORY_TYPE, CUDA_MEMORY_ORDINAL}, type = 0;
    int ordinal = -1;
    /* The call fails before cuInit, and then no memory is on a device. */
    CuResult result = hvd_cuda.attributes(2, asked, (void *[]){&type, &ordinal}, (CuAddress)memory);
    return result == CUDA_OK && type == CUDA_DEVICE_MEMORY ? ordinal : -1;
}
