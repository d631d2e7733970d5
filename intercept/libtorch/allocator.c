/* PyTorch's CPU allocator, c10::alloc_cpu and c10::free_cpu, so that gradients are born in shared memory. */
#include "shim/base/symbol.h"
#include "shim/transport/arena.h"

#define ALLOCATE "_ZN3c109alloc_cpuEm"
#define RELEASE "_ZN3c108free_cpuEPv"

HVD_EXPORT void *hvd_c10_allocate(size_t bytes) __asm__(ALLOCATE);
HVD_EXPORT void hvd_c10_release(void *block) __asm__(RELEASE);

void *hvd_c10_allocate(size_t bytes)
{
    static void *_Atomic cache;
    void *block = hvd_arena_allocate(bytes);
    return block ? block : ((void *(*)(size_t))hvd_symbol_real(&cache, ALLOCATE))(bytes);
}

void hvd_c10_release(void *block)
{
    static void *_Atomic cache;
    if (!hvd_arena_free(block))
        ((void (*)(void *))hvd_symbol_real(&cache, RELEASE))(block);
}
