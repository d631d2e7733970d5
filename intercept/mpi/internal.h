/* What the files of the MPI interceptor share. */
#pragma once

#include "shim/base/ompi.h"
#include "shim/base/symbol.h"
#include "shim/lifecycle/session.h"
#include "shim/transport/stage.h"

/* The function that the program would have called without the shim. Used inside the exported `name`. */
#define HVD_REAL(name) ((__typeof__(&name))hvd_symbol_real(&real_##name, #name))
#define HVD_DECLARE_REAL(name) static void *_Atomic real_##name

/* Set inside MPI_Init, alike on all ranks. */
typedef struct {
    HvdPassReason idle_reason; /* why nothing is routed, while hvd_session.engine is NULL */
    bool watching;
    bool can_defer; /* every rank has MPI_THREAD_MULTIPLE */
    bool stages;    /* on this rank alone: a buffer may be on a CUDA device */
    int *hosts;     /* for each rank of MPI_COMM_WORLD */
} HvdMpiJob;

extern HvdMpiJob hvd_mpi_job;

/* Stops every rank. The cause has been logged. Returning an error instead would let a program that ignores
 * error codes train on a wrong gradient. */
_Noreturn void hvd_mpi_abort(void);

/* handshake.c: returns once every rank is known to run this shim, and otherwise stops the job. False, on
 * every rank, if this MPI cannot carry the handshake. */
bool hvd_mpi_handshake(HvdIdentity identity, int64_t timeout);

/* staging.c */
typedef struct {
    HvdStage *stage; /* NULL if both buffers are in host memory */
    void *output;    /* the program's */
} HvdStaging;

/* Points the tensor at host memory that holds its input. */
HvdStaging hvd_mpi_stage(HvdTensor *tensor);
/* From any thread. */
void hvd_mpi_unstage(HvdStaging staging, const HvdTensor *tensor, bool is_reduced);

/* types.c */
void hvd_mpi_types_setup(void);
bool hvd_mpi_translate(MpiHandle type, MpiHandle op, HvdTensor *tensor, HvdPassReason *why);

/* comms.c. The group for a communicator, opened on first use, or NULL if it cannot have one. */
void hvd_mpi_comms_setup(void);
HvdGroup *hvd_mpi_group(MpiHandle comm, bool blocking);

/* An MPI attribute that is not inherited, and calls `on_delete` when its communicator goes. */
int hvd_mpi_attribute_key(MpiAttributeDelete *on_delete);

void hvd_mpi_check(int error, const char *call);

/* For calls of our own that only a broken MPI fails. */
#define HVD_MPI(function, ...) hvd_mpi_check(hvd_ompi.function(__VA_ARGS__), #function)
