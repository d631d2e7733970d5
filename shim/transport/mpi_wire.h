/* The wire over MPI point-to-point. All groups share one private copy of MPI_COMM_WORLD, because duplicating
 * a communicator blocks and a group may begin inside MPI_Iallreduce. Tags keep them apart. */
#pragma once

#include "shim/base/mpi.h"
#include "shim/transport/wire.h"

/* `carrier` is the private copy. Its errors must be returned, not fatal. */
HvdStatus hvd_mpi_wire_setup(MpiHandle carrier);

/* `comm` is the program's, and is used only by `greet`, which waits for the other ranks if `greet_blocking`.
 * `world_ranks` has an entry for each of its ranks. */
HvdWire *hvd_mpi_wire_create(MpiHandle comm, bool greet_blocking, const int *world_ranks, int size);

/* Lets MPI advance the program's own pending operations. */
void hvd_mpi_wire_nudge(void);
