/* Agreement on one host, through the rendezvous file. Rank 0 counts the votes, so all ranks see the same
 * decision. It needs no backup, because the job cannot go on without rank 0 anyway. */
#include "shim/base/proc_info.h"
#include "shim/transport/fault_tolerance_vote.h"
#include "shim/transport/rendezvous_slot.h"

#include <unistd.h>

static HvdRendezvous *rendezvous;
static const char *rendezvous_folder;

/* Waits until `word` has reached vote `number`. Returns false if the slot's rank exits first. */
static bool await(const HvdRendezvousSlot *slot, const _Atomic uint64_t *word, uint64_t number)
{
    for (int64_t start = *word / 2 < number ? hvd_now() : 0; *word / 2 < number;)
        if (hvd_agreement_rest(start) > 10 * HVD_MILLISECOND && hvd_process_has_exited(slot->pid))
            break;
    return *word / 2 >= number;
}

static void count_votes(uint64_t number)
{
    HvdRendezvousSlot *slots = rendezvous->slots, *end = slots + rendezvous->size;
    bool passes = true;
    for (const HvdRendezvousSlot *slot = slots; slot < end; slot++)
        passes &= slot->is_out || (await(slot, &slot->vote, number) && slot->vote % 2);
    for (HvdRendezvousSlot *slot = slots; !passes && slot < end; slot++)
        slot->is_out = slot->is_out || slot->vote / 2 < number || hvd_process_has_exited(slot->pid);
    slots->decision = 2 * number + passes;
}

static HvdStatus vote(bool is_for)
{
    HvdRendezvousSlot *first = rendezvous->slots, *own = first + rendezvous->rank;
    uint64_t number = own->vote / 2 + 1;
    own->vote = 2 * number + is_for;
    if (own == first)
        count_votes(number);
    return !await(first, &first->decision, number) ? HVD_FAILED : first->decision % 2 ? HVD_OK : HVD_DECLINED;
}

static HvdTransport *shrink(int *ids, int *count)
{
    *count = 0;
    for (int rank = 0; rank < rendezvous->size; rank++)
        if (!rendezvous->slots[rank].is_out)
            ids[(*count)++] = rank;
    HvdRendezvous *next = hvd_rendezvous_open(rendezvous_folder, rendezvous->size);
    if (!next)
        return NULL;
    next->has_shrunk = true;
    return hvd_rendezvous_transport(next, rendezvous->rank, rendezvous->timeout);
}

const HvdAgreement *hvd_rendezvous_agreement(const char *folder, int rank, int size, int64_t timeout)
{
    static const HvdAgreement agreement = {vote, shrink, NULL};
    if (!(rendezvous = hvd_rendezvous_open(rendezvous_folder = folder, size)))
        return NULL;
    rendezvous->rank = rank;
    rendezvous->timeout = timeout;
    rendezvous->slots[rank].pid = getpid();
    return &agreement;
}
