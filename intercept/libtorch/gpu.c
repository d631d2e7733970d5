/* Tensors on a GPU. A libtorch without CUDA lacks these functions, so they are looked up when needed. */
#include "intercept/libtorch/internal.h"

/* The bits of c10::AutogradState. */
enum { GRAD_MODE = 1, MULTITHREADING = 8, SEARCHED_BYTES = 32 };

/* c10::cuda::CUDAStream */
typedef struct {
    int64_t device, id;
} TorchStream;

static bool in_use;

bool hvd_tensor_is_on_gpu(Tensor tensor)
{
    return hvd_torch.device(tensor).type == TORCH_CUDA;
}

static TorchStream current_stream(Tensor tensor)
{
    static void *_Atomic cache;
    TorchStream (*current)(int8_t) = hvd_symbol_real(&cache, "_ZN3c104cuda20getCurrentCUDAStreamEa");
    return current(hvd_torch.device(tensor).index);
}

CuStream hvd_tensor_stream(Tensor tensor)
{
    static void *_Atomic cache;
    CuStream (*handle)(const TorchStream *) = hvd_symbol_real(&cache, "_ZNK3c104cuda10CUDAStream6streamEv");
    TorchStream stream = current_stream(tensor);
    return handle(&stream);
}

void hvd_tensor_record_stream(Tensor tensor)
{
    static void *_Atomic cache;
    void (*record)(Tensor *, TorchStream) =
        hvd_symbol_real(&cache, OP("13record_stream", "RNS_6TensorEN3c106StreamE"));
    record(&tensor, current_stream(tensor));
}

void hvd_tensor_use_gpu(Tensor tensor)
{
    hvd_ok(hvd_distribute_use_gpu(hvd_torch.device(tensor).index, hvd_tensor_stream(tensor)));
    if (!in_use)
        hvd_torch_leave_first();
    in_use = true;
}

void hvd_tensor_copy_on_gpu(Tensor tensor, const HvdArray *from)
{
    void *to = hvd_tensor_array(tensor).data;
    HVD_IN_CONTEXT(hvd_cuda_context(hvd_torch.device(tensor).index));
    if (!HVD_CUDA(copy, (CuAddress)to, (CuAddress)from->data, hvd_array_bytes(from),
                  hvd_tensor_stream(tensor)))
        hvd_torch_refuse("cannot write a tensor on the GPU");
}

/* Finds the byte with autograd's multithreading flag, whose setter is inline. The same byte holds the
 * gradient mode, so it is the one that changes when that mode is toggled. */
static uint8_t *find_switches(void)
{
    static void *_Atomic cache;
    uint8_t *(*state_of_thread)(void) = hvd_symbol_real(&cache, "_ZN3c1013AutogradState13get_tls_stateEv");
    uint8_t *state = state_of_thread();
    for (size_t at = 0; at < SEARCHED_BYTES; at++) {
        NO_GRAD;
        uint8_t without = state[at];
        hvd_torch.enable_grad(true);
        if ((state[at] ^ without) == GRAD_MODE)
            return &state[at];
    }
    hvd_torch_refuse(
        "this libtorch keeps autograd's switches in another way, so it cannot be followed on a GPU");
}

void hvd_gpu_keep_backward_here(Tensor root)
{
    if (in_use || hvd_tensor_is_on_gpu(root))
        *find_switches() &= (uint8_t)~MULTITHREADING;
}
