/* The engine's group for each communicator. It is kept in an attribute, because MPI reuses handles. */
#include "intercept/mpi/internal.h"
#include "shim/base/log.h"
#include "shim/transport/mpi_wire.h"

#include <stdlib.h>

static int group_key;

/* Looking up an attribute takes a lock, so each thread remembers its last answer until any communicator goes.
 */
static _Atomic uint64_t generation = 1;
static _Thread_local struct {
    MpiHandle comm;
    HvdGroup *group;
    uint64_t generation;
} recent __attribute__((tls_model("initial-exec")));

/* The communicators that this thread is freeing, innermost first. */
typedef struct Dying {
    MpiHandle comm;
    const struct Dying *outer;
} Dying;
static _Thread_local const Dying *dying __attribute__((tls_model("initial-exec")));

/* In the attribute, in place of a group: MPI_Comm_idup has been called on the communicator. */
static char was_duplicated;

HVD_DECLARE_REAL(MPI_Comm_free);
HVD_DECLARE_REAL(MPI_Comm_disconnect);
HVD_DECLARE_REAL(MPI_Comm_idup);

static int do_not_copy(MpiHandle comm, int key, void *state, void *in, void *out, int *copied)
{
    (void)comm, (void)key, (void)state, (void)in, (void)out;
    *copied = 0;
    return OMPI_SUCCESS;
}

int hvd_mpi_attribute_key(MpiAttributeDelete *on_delete)
{
    int key = 0;
    HVD_MPI(Comm_create_keyval, do_not_copy, on_delete, &key, NULL);
    return key;
}

static int on_comm_free(MpiHandle comm, int key, void *group, void *state)
{
    (void)comm, (void)key, (void)state;
    generation++;
    /* In MPI_Finalize the engine has gone first, and its groups with it. */
    if (group && group != &was_duplicated && hvd_session.engine)
        hvd_group_close(group);
    return OMPI_SUCCESS;
}

void hvd_mpi_comms_setup(void)
{
    group_key = hvd_mpi_attribute_key(on_comm_free);
}

/* False if the communicator reaches into another job. Then it does so from every rank's point of view. */
static bool locate(MpiHandle comm, int size, int *world_ranks, int *hosts)
{
    MpiHandle group = NULL, world = NULL;
    for (int rank = 0; rank < size; rank++)
        hosts[rank] = rank;
    HVD_MPI(Comm_group, comm, &group);
    HVD_MPI(Comm_group, hvd_ompi.world, &world);
    HVD_MPI(Group_translate_ranks, group, size, hosts, world, world_ranks);
    HVD_MPI(Group_free, &world);
    HVD_MPI(Group_free, &group);
    for (int rank = 0; rank < size; rank++) {
        if (world_ranks[rank] == OMPI_UNDEFINED)
            return false;
        hosts[rank] = hvd_mpi_job.hosts[world_ranks[rank]];
    }
    return true;
}

static HvdGroup *open_group(MpiHandle comm, bool greet_blocking)
{
    int inter = 0;
    HVD_MPI(Comm_test_inter, comm, &inter);
    if (inter)
        return NULL;
    HvdMembers members = {0};
    HVD_MPI(Comm_rank, comm, &members.rank);
    HVD_MPI(Comm_size, comm, &members.size);
    int *world_ranks = hvd_allocate(2 * (size_t)members.size, sizeof(int));
    if (!world_ranks)
        hvd_mpi_abort();
    members.ids = world_ranks;
    members.hosts = world_ranks + members.size;
    HvdGroup *group = NULL;
    if (locate(comm, members.size, world_ranks, world_ranks + members.size)) {
        HvdWire *wire = hvd_mpi_wire_create(comm, greet_blocking, world_ranks, members.size);
        group = wire ? hvd_group_open(hvd_session.engine, &members, wire) : NULL;
        if (!group)
            hvd_mpi_abort();
    }
    free(world_ranks);
    return group;
}

/* False if `comm` is not a communicator. That is for MPI to report. */
static bool look_up(MpiHandle comm, void **value, int *found)
{
    return comm && comm != hvd_ompi.comm_null &&
           hvd_ompi.Comm_get_attr(comm, group_key, value, found) == OMPI_SUCCESS;
}

HvdGroup *hvd_mpi_group(MpiHandle comm, bool blocking)
{
    for (const Dying *entry = dying; entry; entry = entry->outer)
        if (entry->comm == comm)
            return NULL;
    uint64_t now = generation;
    if (recent.comm == comm && recent.generation == now)
        return recent.group;
    void *group = NULL;
    int found = 0;
    if (!look_up(comm, &group, &found))
        return NULL;
    if (!found || group == &was_duplicated) {
        group = open_group(comm, blocking && found);
        HVD_MPI(Comm_set_attr, comm, group_key, group);
    }
    recent.comm = comm;
    recent.group = group;
    recent.generation = now;
    return group;
}

/* The program's attribute callbacks may reduce on a communicator as it goes. Those calls pass through: our
 * own attribute may be gone by then, on some ranks only, and a new one would outlive the handle. */
static int free_comm(int (*real)(MpiHandle *), MpiHandle *comm)
{
    if (!hvd_session.engine || !comm)
        return real(comm);
    Dying entry = {*comm, dying};
    dying = &entry;
    int error = real(comm);
    dying = entry.outer;
    return error;
}

HVD_EXPORT int MPI_Comm_free(MpiHandle *comm)
{
    return free_comm(HVD_REAL(MPI_Comm_free), comm);
}

HVD_EXPORT int MPI_Comm_disconnect(MpiHandle *comm)
{
    return free_comm(HVD_REAL(MPI_Comm_disconnect), comm);
}

/* Open MPI's idup starts nonblocking collectives on its parent at moments that differ between ranks, and a
 * nonblocking greeting could match one of them. It is otherwise preferred, because a stall in it can be
 * reported. */
static void note_idup(MpiHandle comm)
{
    void *value = NULL;
    int found = 0;
    if (hvd_session.engine && look_up(comm, &value, &found) && !found)
        HVD_MPI(Comm_set_attr, comm, group_key, &was_duplicated);
}

HVD_EXPORT int MPI_Comm_idup(MpiHandle comm, MpiHandle *copy, MpiHandle *request)
{
    note_idup(comm);
    return HVD_REAL(MPI_Comm_idup)(comm, copy, request);
}
