#include "shim/collective/resident.h"

#include <stdatomic.h>
#include <sys/param.h>

/* With more than two ranks, a sum is copied on while it is in the L1 cache. */
enum { CHUNK_BYTES = 16384, LINE = 64 };

#define ELSEWHERE SIZE_MAX

typedef struct {
    size_t offset, count;
    HvdType type;
} Entry;

typedef struct {
    _Alignas(LINE) _Atomic uint64_t listed;
    _Alignas(LINE) Entry entries[HVD_RESIDENT_LIST];
} List;

size_t hvd_resident_overhead(void)
{
    return sizeof(List);
}

static List *list_of(const HvdResident *resident, int rank)
{
    return (List *)(resident->bases[rank] + resident->capacity) - 1;
}

static Entry *entry_of(const HvdResident *resident, int rank, uint64_t number)
{
    return &list_of(resident, rank)->entries[number % HVD_RESIDENT_LIST];
}

uint64_t hvd_resident_list(HvdResident *resident, const HvdTensor *tensor)
{
    size_t offset = (uintptr_t)tensor->output - (uintptr_t)resident->bases[resident->rank];
    *entry_of(resident, resident->rank, resident->listed) = (Entry){offset < resident->capacity ? offset : ELSEWHERE, tensor->count, tensor->type};
    atomic_store_explicit(&list_of(resident, resident->rank)->listed, ++resident->listed, memory_order_release);
    return resident->listed - 1;
}

bool hvd_resident_serves(const HvdResident *resident, uint64_t number)
{
    const Entry *first = entry_of(resident, 0, number);
    for (int rank = 0; rank < resident->size; rank++) {
        const Entry *entry = entry_of(resident, rank, number);
        if (entry->offset == ELSEWHERE || entry->count != first->count || entry->type != first->type)
            return false;
    }
    return true;
}

static void sum_part(const HvdResident *resident, uint64_t number)
{
    const Entry *entry = entry_of(resident, resident->rank, number);
    int ranks = resident->size;
    size_t bytes = entry->count * hvd_type_size(entry->type), part = roundup(howmany(bytes, (size_t)ranks), LINE);
    size_t start = part * (size_t)resident->rank, end = MIN(start + part, bytes), step = ranks == 2 ? part : CHUNK_BYTES;
    char *copies[HVD_RESIDENT_RANKS];
    for (size_t at = start; at < end; at += step) {
        size_t length = MIN(step, end - at);
        for (int rank = 0; rank < ranks; rank++)
            copies[rank] = resident->bases[rank] + entry_of(resident, rank, number)->offset + at;
        hvd_kernel_reduce(resident->kernels, entry->type, HVD_SUM,
                          &(HvdReduction){copies[0], copies[1], (const void *const *)copies, ranks, hvd_type_count(entry->type, length)});
        for (int rank = 2; rank < ranks; rank++)
            resident->kernels->copy(copies[rank], copies[0], length);
    }
}

void hvd_resident_work(HvdResident *resident)
{
    uint64_t ready = resident->listed;
    for (int rank = 0; rank < resident->size; rank++) {
        uint64_t listed = atomic_load_explicit(&list_of(resident, rank)->listed, memory_order_acquire);
        ready = MIN(ready, listed);
    }
    for (; resident->worked < ready; resident->worked++)
        if (resident->size > 1 && hvd_resident_serves(resident, resident->worked))
            sum_part(resident, resident->worked);
}
