#include "shim/collective/resident.h"

#include <stdatomic.h>
#include <sys/param.h>

/* With more than two ranks, a sum is copied on while it is in the L1 cache. */
enum { STRIP_BYTES = 16384, PIECE_BYTES = 256 * 1024, PIECE_BITS = 20, LINE = 64 };

#define ELSEWHERE SIZE_MAX

typedef struct {
    size_t offset, count;
    HvdType type;
} Entry;

typedef struct {
    _Alignas(LINE) _Atomic uint64_t listed;
    _Alignas(LINE) _Atomic uint64_t cursor; /* in rank 0's list: the next tensor and piece to claim */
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
    *entry_of(resident, resident->rank, resident->listed) =
        (Entry){offset < resident->capacity ? offset : ELSEWHERE, tensor->count, tensor->type};
    atomic_store_explicit(&list_of(resident, resident->rank)->listed, ++resident->listed,
                          memory_order_release);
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

static void sum_piece(const HvdResident *resident, uint64_t number, size_t start, size_t end)
{
    HvdType type = entry_of(resident, 0, number)->type;
    int ranks = resident->size;
    char *copies[HVD_RESIDENT_RANKS];
    for (size_t at = start, step = ranks == 2 ? PIECE_BYTES : STRIP_BYTES; at < end; at += step) {
        size_t length = MIN(step, end - at);
        for (int rank = 0; rank < ranks; rank++)
            copies[rank] = resident->bases[rank] + entry_of(resident, rank, number)->offset + at;
        hvd_kernel_reduce(resident->kernels, type, HVD_SUM,
                          &(HvdReduction){copies[0], copies[1], (const void *const *)copies, ranks,
                                          hvd_type_count(type, length)});
        for (int rank = 2; rank < ranks; rank++)
            resident->kernels->copy(copies[rank], copies[0], length);
    }
}

static uint64_t listed_by_all(const HvdResident *resident)
{
    uint64_t least = resident->listed;
    for (int rank = 0; rank < resident->size; rank++) {
        uint64_t listed = atomic_load_explicit(&list_of(resident, rank)->listed, memory_order_acquire);
        least = MIN(least, listed);
    }
    return least;
}

bool hvd_resident_ahead(const HvdResident *resident)
{
    return listed_by_all(resident) < resident->listed;
}

bool hvd_resident_work(HvdResident *resident)
{
    _Atomic uint64_t *cursor = &list_of(resident, 0)->cursor;
    for (uint64_t seen = *cursor, ready = listed_by_all(resident); seen >> PIECE_BITS < ready;) {
        uint64_t number = seen >> PIECE_BITS;
        const Entry *entry = entry_of(resident, 0, number);
        bool served = resident->size > 1 && hvd_resident_serves(resident, number);
        size_t bytes = served ? entry->count * hvd_type_size(entry->type) : 0,
               start = (seen - (number << PIECE_BITS)) * PIECE_BYTES;
        if (atomic_compare_exchange_weak(
                cursor, &seen, start + PIECE_BYTES < bytes ? seen + 1 : (number + 1) << PIECE_BITS)) {
            sum_piece(resident, number, start, MIN(start + PIECE_BYTES, bytes));
            return true;
        }
    }
    return false;
}
