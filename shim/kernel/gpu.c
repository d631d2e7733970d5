#include "shim/kernel/gpu.h"
#include "config/config.h"
#include "shim/base/log.h"
#include "shim/kernel/gpu_module.h"
#include "shim/kernel/pack.h"

#include <pthread.h>
#include <sys/param.h>

/* The kernels count a segment's bytes in an int. */
enum { SEGMENT_BYTES = 1 << 30 };

_Static_assert(sizeof(HvdLaunch) <= 4096, "a launch fits a kernel's arguments");

/* Embeds the compiled CUDA kernels. The file is empty if the build had no CUDA Toolkit. */
__asm__(".pushsection .rodata\n"
        ".balign 64\n"
        "hvd_image: .incbin \"pack.fatbin\"\n"
        "hvd_image_end: .byte 0\n"
        ".popsection");
extern const char hvd_image[] __attribute__((visibility("hidden")));
extern const char hvd_image_end[] __attribute__((visibility("hidden")));

static bool load(HvdGpu *gpu, int ordinal, CuContext context)
{
    HVD_IN_CONTEXT(context);
    bool has_fatbin = (uintptr_t)hvd_image_end != (uintptr_t)hvd_image;
    HvdGpuModule kernels = {.fatbin = has_fatbin ? hvd_image : NULL, .ordinal = ordinal};
    if (!hvd_gpu_module_load(&kernels)) {
        hvd_log(HVD_ERROR, "cannot load the CUDA kernels: %s", kernels.account);
        return false;
    }
    hvd_log(HVD_DEBUG, "%s", kernels.account);
    return HVD_CUDA(function, &gpu->pack, kernels.module, "hvd_pack") &&
           HVD_CUDA(function, &gpu->unpack, kernels.module, "hvd_unpack");
}

const HvdGpu *hvd_gpu_open(int ordinal)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static HvdGpu gpus[HVD_MOST_DEVICES];
    static bool tried[HVD_MOST_DEVICES];
    CuContext context = hvd_cuda_context(ordinal);
    if (!context)
        return NULL;
    HvdGpu *gpu = &gpus[ordinal];
    pthread_mutex_lock(&lock);
    if (!tried[ordinal] && load(gpu, ordinal, context))
        gpu->context = context;
    tried[ordinal] = true;
    bool loaded = gpu->context;
    pthread_mutex_unlock(&lock);
    return loaded ? gpu : NULL;
}

size_t hvd_gpu_room(size_t count, HvdType packed_type)
{
    return roundup(count * hvd_type_size(packed_type), HVD_UNIT_BYTES);
}

NcclType hvd_nccl_type(HvdType type)
{
    static const NcclType types[HVD_TYPE_COUNT] = {
        [HVD_I8] = NCCL_I8,   [HVD_U8] = NCCL_U8,    [HVD_I32] = NCCL_I32, [HVD_U32] = NCCL_U32,
        [HVD_I64] = NCCL_I64, [HVD_U64] = NCCL_U64,  [HVD_F16] = NCCL_F16, [HVD_F32] = NCCL_F32,
        [HVD_F64] = NCCL_F64, [HVD_BF16] = NCCL_BF16};
    return types[type];
}

static HvdForm form_of(const HvdPacking *packing, double factor)
{
    static const HvdForm scaling[HVD_TYPE_COUNT] = {[HVD_F16] = HVD_FORM_SCALE_F16,
                                                    [HVD_BF16] = HVD_FORM_SCALE_BF16,
                                                    [HVD_F32] = HVD_FORM_SCALE_F32,
                                                    [HVD_F64] = HVD_FORM_SCALE_F64};
    if (packing->packed_type == HVD_F32 && hvd_type_is_half(packing->type))
        return packing->type == HVD_F16 ? HVD_FORM_FROM_F16 : HVD_FORM_FROM_BF16;
    if (packing->packed_type != packing->type)
        return packing->packed_type == HVD_F16 ? HVD_FORM_AS_F16 : HVD_FORM_AS_BF16;
    return factor == 1 ? HVD_FORM_COPY : scaling[packing->type];
}

/* Launches the kernel, and resets `launch` for the next part of the buffer. */
static bool start(CuFunction kernel, HvdLaunch *launch, CuStream stream)
{
    bool started = !launch->count || HVD_CUDA(launch, kernel, howmany(launch->units, HVD_BLOCK_UNITS), 1, 1,
                                              HVD_BLOCK_THREADS, 1, 1, 0, stream, (void *[]){launch}, NULL);
    launch->buffer += (size_t)launch->units * HVD_UNIT_BYTES;
    launch->count = launch->units = 0;
    return started;
}

static bool move(CuFunction kernel, bool packs, const HvdPacking *packing, double factor, CuStream stream)
{
    HvdLaunch launch = {.buffer = packing->buffer, .factor = factor, .form = form_of(packing, factor)};
    for (const HvdPiece *piece = packing->pieces; piece < packing->pieces + packing->length; piece++) {
        char *tensor = packs ? (char *)piece->input : piece->output;
        for (size_t at = 0, all = piece->count * hvd_type_size(packing->type); at < all;
             at += SEGMENT_BYTES) {
            size_t bytes = MIN(SEGMENT_BYTES, all - at);
            launch.segments[launch.count++] = (HvdPackSegment){tensor + at, launch.units, (uint32_t)bytes};
            launch.units +=
                hvd_gpu_room(hvd_type_count(packing->type, bytes), packing->packed_type) / HVD_UNIT_BYTES;
            bool full = launch.count == HVD_LAUNCH_SEGMENTS || launch.units > INT32_MAX;
            if (full && !start(kernel, &launch, stream))
                return false;
        }
    }
    return start(kernel, &launch, stream);
}

bool hvd_gpu_pack(const HvdGpu *gpu, const HvdPacking *packing, double factor, CuStream stream)
{
    return move(gpu->pack, true, packing, factor, stream);
}

bool hvd_gpu_unpack(const HvdGpu *gpu, const HvdPacking *packing, double factor, CuStream stream)
{
    return move(gpu->unpack, false, packing, factor, stream);
}
