#include "shim/base/ompi.h"
#include "shim/transport/post.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_UNSENT_BYTES = 16 << 20 };

typedef struct Parcel {
    struct Parcel *next;
    MpiHandle request;
    size_t bytes;
    char letter[];
} Parcel;

static MpiHandle carrier;
static Parcel *parcels;
static size_t unsent_bytes;

bool hvd_mpi_post_open(void *comm)
{
    return hvd_ompi.Comm_dup(comm, &carrier) == OMPI_SUCCESS &&
           hvd_ompi.Comm_set_errhandler(carrier, hvd_ompi.errors_return) == OMPI_SUCCESS;
}

static bool has_ended(MpiHandle *request, MpiStatus *status)
{
    int done = 0;
    return hvd_ompi.Test(request, &done, status) != OMPI_SUCCESS || done;
}

bool hvd_mpi_post_is_sending(void)
{
    for (Parcel **link = &parcels, *parcel; (parcel = *link);) {
        if (!has_ended(&parcel->request, NULL)) {
            link = &parcel->next;
            continue;
        }
        *link = parcel->next;
        unsent_bytes -= parcel->bytes;
        free(parcel);
    }
    return parcels;
}

HvdDelivery hvd_mpi_post_send(int to, const void *letter, size_t bytes)
{
    /* The timeline's long letters must leave room for an inquiry. */
    bool has_room = unsent_bytes + bytes * 64 <= MOST_UNSENT_BYTES;
    Parcel *parcel = has_room ? malloc(sizeof *parcel + bytes) : NULL;
    if (!parcel)
        return HVD_POST_FULL;
    *parcel = (Parcel){parcels, NULL, bytes};
    memcpy(parcel->letter, letter, bytes);
    if (hvd_ompi.Isend(parcel->letter, (int)bytes, hvd_ompi.byte, to, 0, carrier, &parcel->request)) {
        free(parcel);
        return HVD_POST_NOBODY;
    }
    parcels = parcel;
    unsent_bytes += bytes;
    return HVD_POST_SENT;
}

size_t hvd_mpi_post_receive(void *letter)
{
    /* Open MPI looks at its sockets only in some of its turns. */
    enum { TURNS = 16 };
    static char arriving[HVD_LETTER_BYTES];
    static MpiHandle request;
    MpiStatus status = {0};
    int found = 0;
    hvd_mpi_post_is_sending();
    for (int turn = 0; !request && !found && turn < TURNS; turn++)
        hvd_ompi.Iprobe(OMPI_ANY_SOURCE, 0, carrier, &found, &status);
    if (found &&
        hvd_ompi.Irecv(arriving, sizeof arriving, hvd_ompi.byte, status.source, 0, carrier, &request))
        request = NULL;
    status.bytes = 0;
    if (!request || !has_ended(&request, &status))
        return 0;
    request = NULL;
    memcpy(letter, arriving, status.bytes);
    return status.bytes;
}

void hvd_mpi_gather_number(void *comm, int64_t mine, int64_t *all)
{
    hvd_ompi.Allgather(&mine, sizeof mine, hvd_ompi.byte, all, sizeof mine, hvd_ompi.byte, comm);
}
