#include "shim/transport/mpi_wire.h"
#include "shim/base/log.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* As many as Open MPI has communicators. */
enum { MOST_ADDRESSES = 65536 };

/* Each rank chooses the address, a range of tags, at which it receives for a group. So none is negotiated. */
typedef struct {
    int world_rank, address;
} Peer;

typedef struct {
    HvdWire base;
    MpiHandle comm;
    bool greet_blocking;
    int size, address;
    HvdTransfer greeting;
    char *cards; /* every rank's address and greeting, and then our own */
    void *all;
    size_t greeting_size;
    Peer peers[];
} MpiWire;

static MpiHandle carrier;
static int address_count;
static bool address_taken[MOST_ADDRESSES];
static pthread_mutex_t address_lock = PTHREAD_MUTEX_INITIALIZER;

static HvdStatus status_of(int error)
{
    return error == HVD_MPI_SUCCESS ? HVD_OK : HVD_FAILED;
}

HvdStatus hvd_mpi_wire_setup(MpiHandle comm)
{
    int *largest_tag = NULL, found = 0;
    carrier = comm;
    int error = hvd_mpi.Comm_get_attr(hvd_mpi.world, hvd_mpi.tag_ub, &largest_tag, &found);
    address_count = MIN((found ? *largest_tag : 32767) / HVD_WIRE_CHANNELS, MOST_ADDRESSES);
    return status_of(error);
}

void hvd_mpi_wire_nudge(void)
{
    /* A probe that matches skips the progress loop, so this one asks for a tag that is never sent. */
    int found = 0;
    hvd_mpi.Iprobe(hvd_mpi.any_source, HVD_WIRE_CHANNELS * address_count, carrier, &found, hvd_mpi.no_status);
}

static int claim_address(void)
{
    pthread_mutex_lock(&address_lock);
    bool *free_one = memchr(address_taken, false, (size_t)address_count);
    if (free_one)
        *free_one = true;
    pthread_mutex_unlock(&address_lock);
    return free_one ? (int)(free_one - address_taken) : -1;
}

static HvdStatus wire_test(HvdWire *base, HvdTransfer *transfer)
{
    (void)base;
    int done = 0;
    /* MPICH's test polls the network even for a request that has ended. These two do not. */
    int error = hvd_mpi.is_mpich ? hvd_mpi.Request_get_status(*transfer, &done, hvd_mpi.no_status)
                                 : hvd_mpi.Test(transfer, &done, hvd_mpi.no_status);
    if (error == HVD_MPI_SUCCESS && done && hvd_mpi.is_mpich)
        error = hvd_mpi.Wait(transfer, hvd_mpi.no_status);
    if (error != HVD_MPI_SUCCESS)
        return HVD_FAILED;
    if (!done)
        return HVD_PENDING;
    *transfer = NULL;
    return HVD_OK;
}

static HvdStatus wire_greet(HvdWire *base, const void *mine, void *all, size_t size)
{
    MpiWire *wire = (MpiWire *)base;
    size_t card = sizeof wire->address + size;
    wire->all = all;
    wire->greeting_size = size;
    wire->cards = hvd_allocate((size_t)wire->size + 1, card);
    if (!wire->cards)
        return HVD_FAILED;
    char *own = wire->cards + (size_t)wire->size * card;
    memcpy(own, &wire->address, sizeof wire->address);
    memcpy(own + sizeof wire->address, mine, size);
    if (wire->greet_blocking)
        return status_of(hvd_mpi.Allgather(own, (int)card, hvd_mpi.byte, wire->cards, (int)card, hvd_mpi.byte,
                                           wire->comm));
    return status_of(hvd_mpi.Iallgather(own, (int)card, hvd_mpi.byte, wire->cards, (int)card, hvd_mpi.byte,
                                        wire->comm, &wire->greeting));
}

static HvdStatus wire_greeted(HvdWire *base)
{
    MpiWire *wire = (MpiWire *)base;
    HvdStatus status = wire->greet_blocking ? HVD_OK : wire_test(base, &wire->greeting);
    size_t size = wire->greeting_size;
    for (int i = 0; status == HVD_OK && i < wire->size; i++) {
        const char *card = wire->cards + (size_t)i * (sizeof wire->address + size);
        memcpy(&wire->peers[i].address, card, sizeof wire->address);
        memcpy((char *)wire->all + (size_t)i * size, card + sizeof wire->address, size);
    }
    return status;
}

static HvdStatus wire_send(HvdWire *base, int peer, int channel, const void *data, size_t size,
                           HvdTransfer *transfer)
{
    const Peer *to = &((MpiWire *)base)->peers[peer];
    int tag = to->address * HVD_WIRE_CHANNELS + channel;
    return status_of(hvd_mpi.Isend(data, (int)size, hvd_mpi.byte, to->world_rank, tag, carrier, transfer));
}

static HvdStatus wire_receive(HvdWire *base, int peer, int channel, void *data, size_t capacity,
                              HvdTransfer *transfer)
{
    const MpiWire *wire = (MpiWire *)base;
    int tag = wire->address * HVD_WIRE_CHANNELS + channel;
    return status_of(hvd_mpi.Irecv(data, (int)capacity, hvd_mpi.byte, wire->peers[peer].world_rank, tag,
                                   carrier, transfer));
}

static void wire_destroy(HvdWire *base)
{
    MpiWire *wire = (MpiWire *)base;
    pthread_mutex_lock(&address_lock);
    address_taken[wire->address] = false;
    pthread_mutex_unlock(&address_lock);
    free(wire->cards);
    free(wire);
}

HvdWire *hvd_mpi_wire_create(MpiHandle comm, bool greet_blocking, const int *world_ranks, int size)
{
    static const HvdWireOps ops = {wire_greet,   wire_greeted, wire_send,
                                   wire_receive, wire_test,    wire_destroy};
    MpiWire *wire = hvd_allocate(1, sizeof *wire + (size_t)size * sizeof(Peer));
    if (!wire)
        return NULL;
    *wire = (MpiWire){.base = {.ops = &ops, .likes_long_messages = hvd_mpi.is_mpich},
                      .comm = comm,
                      .greet_blocking = greet_blocking,
                      .size = size,
                      .address = claim_address()};
    if (wire->address < 0) {
        hvd_log(HVD_FATAL, "more than %d communicators with allreduces are open at once; free some",
                address_count);
        free(wire);
        return NULL;
    }
    for (int i = 0; i < size; i++)
        wire->peers[i].world_rank = world_ranks[i];
    return &wire->base;
}
