/* The part of Open MPI's ABI that we use, which 4.1 and 5.0 share. It is spelled out here, and looked up at
 * run time, so that the library neither needs an MPI to build nor loads one. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* A communicator, type, operation, group or request. MPICH's are ints, which travel in the same registers and
 * stack slots, so they can be passed on under this type. */
typedef void *MpiHandle;

typedef struct {
    int source, tag, error, cancelled;
    size_t bytes;
} MpiStatus;

enum {
    OMPI_SUCCESS = 0,
    OMPI_ERR_OTHER = 16,
    OMPI_UNDEFINED = -32766,
    OMPI_ANY_SOURCE = -1,
    OMPI_ANY_TAG = -1,
    OMPI_TAG_UB = 0,
    OMPI_COMM_TYPE_SHARED = 0,
    OMPI_THREAD_SINGLE = 0,
    OMPI_THREAD_MULTIPLE = 3,
};

#define OMPI_IN_PLACE ((void *)1)

typedef int MpiAttributeDelete(MpiHandle comm, int key, void *value, void *state);
typedef int MpiAttributeCopy(MpiHandle comm, int key, void *state, void *in, void *out, int *copied);

#define HVD_OMPI_FUNCTIONS(X)                                                                      \
    X(Abort, MpiHandle, int)                                                                       \
    X(Allgather, const void *, int, MpiHandle, void *, int, MpiHandle, MpiHandle)                  \
    X(Allreduce, const void *, void *, int, MpiHandle, MpiHandle, MpiHandle)                       \
    X(Bcast, void *, int, MpiHandle, int, MpiHandle)                                               \
    X(Comm_create_keyval, MpiAttributeCopy *, MpiAttributeDelete *, int *, void *)                 \
    X(Comm_dup, MpiHandle, MpiHandle *)                                                            \
    X(Comm_free, MpiHandle *)                                                                      \
    X(Comm_get_attr, MpiHandle, int, void *, int *)                                                \
    X(Comm_get_errhandler, MpiHandle, MpiHandle *)                                                 \
    X(Comm_group, MpiHandle, MpiHandle *)                                                          \
    X(Comm_rank, MpiHandle, int *)                                                                 \
    X(Comm_set_attr, MpiHandle, int, void *)                                                       \
    X(Comm_set_errhandler, MpiHandle, MpiHandle)                                                   \
    X(Comm_size, MpiHandle, int *)                                                                 \
    X(Comm_split_type, MpiHandle, int, int, MpiHandle, MpiHandle *)                                \
    X(Comm_test_inter, MpiHandle, int *)                                                           \
    X(Errhandler_free, MpiHandle *)                                                                \
    X(Finalize, void)                                                                              \
    X(Grequest_complete, MpiHandle)                                                                \
    X(Grequest_start, int (*)(void *, MpiStatus *), int (*)(void *), int (*)(void *, int), void *, \
      MpiHandle *)                                                                                 \
    X(Group_free, MpiHandle *)                                                                     \
    X(Group_translate_ranks, MpiHandle, int, const int *, MpiHandle, int *)                        \
    X(Iallgather, const void *, int, MpiHandle, void *, int, MpiHandle, MpiHandle, MpiHandle *)    \
    X(Iallreduce, const void *, void *, int, MpiHandle, MpiHandle, MpiHandle, MpiHandle *)         \
    X(Ibarrier, MpiHandle, MpiHandle *)                                                            \
    X(Init_thread, int *, char ***, int, int *)                                                    \
    X(Iprobe, int, int, MpiHandle, int *, MpiStatus *)                                             \
    X(Irecv, void *, int, MpiHandle, int, int, MpiHandle, MpiHandle *)                             \
    X(Isend, const void *, int, MpiHandle, int, int, MpiHandle, MpiHandle *)                       \
    X(Query_thread, int *)                                                                         \
    X(Request_get_status, MpiHandle, int *, MpiStatus *)                                           \
    X(Test, MpiHandle *, int *, MpiStatus *)                                                       \
    X(Type_size, MpiHandle, int *)                                                                 \
    X(Wait, MpiHandle *, MpiStatus *)

/* Each handle is the address of the global ompi_<symbol>. */
#define HVD_OMPI_HANDLES(X)             \
    X(world, mpi_comm_world)            \
    X(self, mpi_comm_self)              \
    X(comm_null, mpi_comm_null)         \
    X(info_null, mpi_info_null)         \
    X(errors_return, mpi_errors_return) \
    X(byte, mpi_byte)                   \
    X(integer, mpi_int)                 \
    X(wide, mpi_long)                   \
    X(sum, mpi_op_sum)                  \
    X(product, mpi_op_prod)             \
    X(min, mpi_op_min)                  \
    X(max, mpi_op_max)                  \
    X(checks_arguments, mpi_param_check)

#define HVD_OMPI_FUNCTION_FIELD(name, ...) int (*name)(__VA_ARGS__);
#define HVD_OMPI_HANDLE_FIELD(name, symbol) MpiHandle name;

typedef struct {
    HVD_OMPI_FUNCTIONS(HVD_OMPI_FUNCTION_FIELD)
    HVD_OMPI_HANDLES(HVD_OMPI_HANDLE_FIELD)
    char version[64]; /* of whichever MPI is loaded; empty if there is none */
} HvdOmpi;

/* The PMPI_ entry points, so that neither the shim nor a profiler sees our own calls. */
extern HvdOmpi hvd_ompi;

/* Fills hvd_ompi. False unless the process has loaded an Open MPI whose ABI we know. */
bool hvd_ompi_resolve(void);
