/* What the files of the MPI interceptor share. */
#pragma once

#include "shim/base/log.h"
#include "shim/base/mpi.h"
#include "shim/base/symbol.h"
#include "shim/lifecycle/session.h"
#include "shim/transport/stage.h"

/* The function that the program would have called without the shim. Used inside the exported `name`. */
#define HVD_REAL(name) ((__typeof__(&name))hvd_symbol_real(&real_##name, #name))
#define HVD_DECLARE_REAL(name) static void *_Atomic real_##name

/* Set inside MPI_Init, alike on all ranks. */
typedef struct {
    HvdPassReason idle_reason; /* why nothing is routed, while hvd_session.engine is NULL */
    HvdCircle *circle;
    int rank;
    bool follows; /* communicators have records */
    bool watching;
    bool compares;  /* calls that pass through, too */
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
HvdEntry hvd_mpi_describe(int64_t count, MpiHandle type, MpiHandle op);

/* passed.c */
typedef struct HvdPassed HvdPassed;
struct HvdMpiComm;
extern _Atomic size_t hvd_mpi_passed_count;

/* Collective. Stops the job if the ranks disagree. */
void hvd_mpi_compare(HvdEntry entry, MpiHandle comm);

/* Before and after the real MPI_Iallreduce. The request is NULL if that has failed. */
HvdPassed *hvd_mpi_passed_begin(const struct HvdMpiComm *record, HvdEntry entry, MpiHandle comm);
void hvd_mpi_passed_keep(HvdPassed *passed, MpiHandle request);

typedef enum { HVD_TESTS, HVD_WAITS_FOR_ANY, HVD_WAITS_FOR_ALL } HvdAwaiting;

typedef struct {
    HvdPassed *first;
    MpiHandle *requests;
    int64_t start;
    bool waits;
} HvdAwaited;

/* Before and after a real call that may complete these requests. */
HvdAwaited hvd_mpi_passed_find(int count, MpiHandle *requests, HvdAwaiting manner);
void hvd_mpi_passed_settle(const HvdAwaited *awaited);

/* comms.c */
typedef struct HvdMpiComm {
    HvdLedger *ledger;
    HvdGroup *group;
    bool was_duplicated; /* by MPI_Comm_idup */
    HvdMembers members;
    int numbers[]; /* for those */
} HvdMpiComm;

void hvd_mpi_comms_setup(void);
/* Each is made on first use. NULL for a communicator that cannot be served. Only the second is collective. */
HvdMpiComm *hvd_mpi_comm(MpiHandle comm);
HvdGroup *hvd_mpi_group(HvdMpiComm *record, MpiHandle comm, bool blocking);

/* An MPI attribute that is not inherited, and calls `on_delete` when its communicator goes. */
int hvd_mpi_attribute_key(MpiAttributeDelete *on_delete);

void hvd_mpi_check(int error, const char *call);

/* For calls of our own that only a broken MPI fails. */
#define HVD_MPI(function, ...) hvd_mpi_check(hvd_mpi.function(__VA_ARGS__), #function)
