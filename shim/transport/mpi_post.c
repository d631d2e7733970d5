#include "shim/base/mpi.h"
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
    return hvd_mpi.Comm_dup(comm, &carrier) == HVD_MPI_SUCCESS &&
           hvd_mpi.Comm_set_errhandler(carrier, hvd_mpi.errors_return) == HVD_MPI_SUCCESS;
}

static bool has_ended(MpiHandle *request, MpiStatus *status)
{
    int done = 0;
    return hvd_mpi.Test(request, &done, status) != HVD_MPI_SUCCESS || done;
}

bool hvd_mpi_post_is_sending(void)
{
    for (Parcel **link = &parcels, *parcel; (parcel = *link);) {
        if (!has_ended(&parcel->request, hvd_mpi.no_status)) {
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
    if (hvd_mpi.Isend(parcel->letter, (int)bytes, hvd_mpi.byte, to, 0, carrier, &parcel->request)) {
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
        hvd_mpi.Iprobe(hvd_mpi.any_source, 0, carrier, &found, &status);
    if (found && hvd_mpi.Irecv(arriving, sizeof arriving, hvd_mpi.byte, status.words[hvd_mpi.source_word], 0,
                               carrier, &request))
        request = NULL;
    int bytes = 0;
    status = (MpiStatus){0};
    if (!request || !has_ended(&request, &status))
        return 0;
    request = NULL;
    if (hvd_mpi.Get_count(&status, hvd_mpi.byte, &bytes) || bytes < 0)
        return 0;
    memcpy(letter, arriving, (size_t)bytes);
    return (size_t)bytes;
}

void hvd_mpi_gather_number(void *comm, int64_t mine, int64_t *all)
{
    hvd_mpi.Allgather(&mine, sizeof mine, hvd_mpi.byte, all, sizeof mine, hvd_mpi.byte, comm);
}
