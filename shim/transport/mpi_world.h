/* MPI for a program that has none: loads the library that belongs to the launcher, and starts it. */
#pragma once

#include "shim/base/identity.h"
#include "shim/transport/wire.h"

/* Waits for the other ranks, and says so after `patience`. Fills in a host number for each rank, and returns
 * a wire among all of them. On failure it has logged why. */
HvdWire *hvd_mpi_world_start(HvdIdentity job, int64_t patience, int *hosts);

HvdStatus hvd_mpi_world_gather(const void *mine, void *all, size_t size);
void hvd_mpi_world_end(void);

/* The lowest rank of `comm` on this host, or -1. Hosts are told apart as MPI does it: containers may share a
 * name or a boot id. */
int hvd_mpi_host_of(void *comm, int rank);
