/* A mock for NCCL. Ranks exchange data through a mapped file, as work on the mock driver's streams. */
#pragma once

#include "tests/mocks/gpu/driver.h"

#include <nccl.h>
#include <stdatomic.h>

enum { MOST_RANKS = 8, CHUNK_BYTES = 1 << 20, NAME_BYTES = 120 };

typedef struct {
    const char *input;
    char *output;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t op;
    int root; /* of a broadcast, or -1 */
    ncclComm_t comm;
    CUstream stream;

    size_t done;
    bool has_posted;
} Collective;

typedef struct {
    _Atomic uint64_t posted, read; /* chunks */
    Collective call;
    _Atomic int splits;
    int colors[2], keys[2];
    _Alignas(16) char chunk[CHUNK_BYTES];
} RankState;

typedef struct {
    _Atomic int present;
    _Atomic bool has_failed; /* some rank has left the set-up with an error */
    RankState ranks[MOST_RANKS];
} SharedState;

struct ncclComm {
    char name[NAME_BYTES];
    SharedState *shared;
    int rank, size;
    CUcontext context;
    CUdeviceptr memory; /* what NCCL takes on the device for its channels */
    bool blocking, ended;
    int polls_left;          /* until a non-blocking call takes effect */
    struct Group *postponed; /* that call's */
    Point latest;
    CUstream streams[16]; /* that have had its work */
    float multiplier;
    struct ncclComm *next;
};

size_t size_of(ncclDataType_t type);

/* collectives.c */
bool run_collective(void *collective);

/* As a GPU would, it does a rank's part when a peer has come to it, whatever the host is doing. */
void serve_peers(ncclComm_t comm);
