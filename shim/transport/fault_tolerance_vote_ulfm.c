/* Agreement between hosts, through Open MPI 5's ULFM. Before a rank votes no, it revokes the communicator,
 * which ends the other ranks' transfers. */
#include "shim/base/symbol.h"
#include "shim/transport/fault_tolerance_vote.h"
#include "shim/transport/mpi_transport.h"

static struct {
    int (*revoke)(MpiHandle comm);
    int (*is_revoked)(MpiHandle comm, int *flag);
    int (*iagree)(MpiHandle comm, int *flag, MpiHandle *request);
    int (*shrink)(MpiHandle comm, MpiHandle *smaller);
} ulfm;

static MpiHandle comm;
static int own_id;

static HvdStatus vote(bool is_for)
{
    static int passes; /* MPI may keep its address after an error */
    MpiHandle request = NULL;
    if (!(passes = is_for))
        ulfm.revoke(comm);
    int error = ulfm.iagree(comm, &passes, &request), done = 0;
    if (error)
        return HVD_FAILED;
    /* If a rank has died, the agreement returns an error on all survivors alike. */
    for (int64_t start = hvd_now(); !(error = hvd_mpi.Test(&request, &done, hvd_mpi.no_status)) && !done;)
        hvd_agreement_rest(start);
    return !error && passes ? HVD_OK : HVD_DECLINED;
}

static HvdTransport *shrink(int *ids, int *count)
{
    if (ulfm.shrink(comm, &comm) || hvd_mpi.Comm_size(comm, count) ||
        hvd_mpi.Comm_set_errhandler(comm, hvd_mpi.errors_return) || hvd_mpi_transport_setup(comm) != HVD_OK)
        return NULL;
    for (int rank = 0; rank < *count; rank++)
        ids[rank] = rank;
    HvdTransport *transport = hvd_mpi_transport_create(comm, true, ids, *count);
    return hvd_mpi.Allgather(&own_id, 1, hvd_mpi.integer, ids, 1, hvd_mpi.integer, comm) ? NULL : transport;
}

static bool is_alarmed(void)
{
    int is_revoked = 0;
    hvd_mpi_transport_poll();
    ulfm.is_revoked(comm, &is_revoked);
    return is_revoked;
}

const HvdAgreement *hvd_mpi_agreement(int rank)
{
    static const HvdAgreement agreement = {vote, shrink, is_alarmed};
    const bool *is_enabled = hvd_symbol_find("ompi_ftmpi_enabled");
    ulfm.revoke = hvd_symbol_find("PMPIX_Comm_revoke");
    ulfm.is_revoked = hvd_symbol_find("PMPIX_Comm_is_revoked");
    ulfm.iagree = hvd_symbol_find("PMPIX_Comm_iagree");
    ulfm.shrink = hvd_symbol_find("PMPIX_Comm_shrink");
    comm = hvd_mpi.world;
    own_id = rank;
    bool has_functions = ulfm.revoke && ulfm.is_revoked && ulfm.iagree && ulfm.shrink;
    return is_enabled && *is_enabled && has_functions ? &agreement : NULL;
}
