/* The entry points of the CUDA pack and unpack kernels. */
#include "shim/kernel/pack.inc"

/* Without __grid_constant__, taking the argument's address would copy it for each thread. */
#define KERNEL(name, packs)                                         \
    extern "C" __global__ void __launch_bounds__(HVD_BLOCK_THREADS) \
        name(const __grid_constant__ HvdLaunch launch)              \
    {                                                               \
        run_thread(&launch, packs, blockIdx.x, threadIdx.x);        \
    }

KERNEL(hvd_pack, true)
KERNEL(hvd_unpack, false)
