/* The MPI calls that the benchmarks measure, on fp32 in place:
 *
 *   4096         one MPI_Allreduce of that many bytes
 *   1000x1024    that many MPI_Iallreduce calls, and then MPI_Waitall
 *   shared4096   the limit for two ranks: no MPI, and buffers that already lie in shared memory
 *   pingpong     a round trip of 8 bytes, to show what the shim costs other traffic
 *   churn        a new communicator, one small allreduce on it, and its end */
#pragma once

#include "tests/support/unwrapped.h"

#include <mpi.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FLAG_BYTES = 4096, LINE_FLOATS = 16 };

typedef struct Case {
    void (*run)(const struct Case *);
    float *values;
    int calls, count;
    MPI_Request *requests;
    MPI_Win window;
    char *shared[2]; /* each rank's flag, and then its values */
} Case;

static int rank, size;

static _Noreturn void die(const char *message, const char *name)
{
    fprintf(stderr, "%s: %s\n", name, message);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static void blocking(const Case *c)
{
    MPI_Allreduce(MPI_IN_PLACE, c->values, c->count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void nonblocking(const Case *c)
{
    for (int i = 0; i < c->calls; i++)
        MPI_Iallreduce(MPI_IN_PLACE, c->values + (size_t)i * (size_t)c->count, c->count, MPI_FLOAT, MPI_SUM,
                       MPI_COMM_WORLD, &c->requests[i]);
    MPI_Waitall(c->calls, c->requests, MPI_STATUSES_IGNORE);
}

static void pingpong(const Case *c)
{
    for (int turn = 0; turn < 2 && rank < 2 && size > 1; turn++) {
        if (turn == rank)
            MPI_Send(c->values, 2, MPI_FLOAT, !rank, 0, MPI_COMM_WORLD);
        else
            MPI_Recv(c->values, 2, MPI_FLOAT, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
}

static void churn(const Case *c)
{
    MPI_Comm comm;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Allreduce(MPI_IN_PLACE, c->values, c->count, MPI_FLOAT, MPI_SUM, comm);
    MPI_Comm_free(&comm);
}

static void meet(const Case *c)
{
    _Atomic long *mine = (_Atomic long *)c->shared[rank], *theirs = (_Atomic long *)c->shared[!rank];
    long round = atomic_load_explicit(mine, memory_order_relaxed) + 1;
    atomic_store_explicit(mine, round, memory_order_release);
    while (atomic_load_explicit(theirs, memory_order_acquire) < round)
        continue;
}

/* Each rank sums half into both buffers, so every value is read once and written once. */
static void in_shared_memory(const Case *c)
{
    float *restrict a = (float *)(c->shared[0] + FLAG_BYTES);
    float *restrict b = (float *)(c->shared[1] + FLAG_BYTES);
    int middle = c->count / 2 / LINE_FLOATS * LINE_FLOATS, end = rank ? c->count : middle;
    meet(c);
    for (int i = rank ? middle : 0; i < end; i++)
        a[i] = b[i] = a[i] + b[i];
    meet(c);
}

/* Small whole numbers, whose sums are exact even in bf16. */
static void check(const Case *c, const char *name)
{
    size_t total = (size_t)c->calls * (size_t)c->count;
    for (size_t i = 0; i < total; i++)
        c->values[i] = (float)(i % 13 + (size_t)rank);
    c->run(c);
    int rank_sum = size * (size - 1) / 2;
    for (size_t i = 0; i < total; i++) {
        /* A round trip leaves both its ranks with rank 0's values. */
        int own = (int)(i % 13), passed = own + (rank < 2 ? 0 : rank);
        if (c->values[i] != (float)(c->run == pingpong ? passed : own * size + rank_sum))
            die("wrong value", name);
    }
    /* Zeros stay finite however often they are summed. */
    memset(c->values, 0, total * sizeof(float));
}

static Case parse(const char *name)
{
    if (!strcmp(name, "pingpong") || !strcmp(name, "churn"))
        return (Case){.run = name[0] == 'p' ? pingpong : churn, .calls = 1, .count = 2};
    size_t prefix = strncmp(name, "shared", 6) ? 0 : 6;
    char *end = NULL;
    long calls = 1, bytes = strtol(name + prefix, &end, 10);
    Case c = {.run = prefix ? in_shared_memory : blocking};
    if (*end == 'x' && !prefix) {
        c.run = nonblocking;
        calls = bytes;
        bytes = strtol(end + 1, &end, 10);
    }
    if (*end || calls < 1 || calls > 1000000 || bytes < 4 || bytes > 1L << 32)
        die("expected BYTES (4 to 2^32), CALLSxBYTES, sharedBYTES, pingpong or churn", name);
    c.calls = (int)calls;
    c.count = (int)(bytes / 4);
    return c;
}

static void share(Case *c, size_t bytes, const char *name)
{
    if (size != 2)
        die("this case needs two ranks", name);
    MPI_Aint length = (MPI_Aint)(bytes / FLAG_BYTES + 3) * FLAG_BYTES;
    char *own = NULL;
    MPI_Win_allocate_shared(length, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &own, &c->window);
    memset(own, 0, (size_t)length);
    for (int owner = 0, unit = 0; owner < 2; owner++) {
        MPI_Win_shared_query(c->window, owner, &length, &unit, &c->shared[owner]);
        c->shared[owner] += -(size_t)c->shared[owner] % FLAG_BYTES;
    }
    c->values = (float *)(c->shared[rank] + FLAG_BYTES);
    UNWRAPPED(PMPI_Barrier)(MPI_COMM_WORLD);
}

/* Both run the case once, and check its sums. */
static Case open_case(const char *name)
{
    Case c = parse(name);
    size_t bytes = (size_t)c.calls * (size_t)c.count * sizeof(float);
    if (c.run == in_shared_memory)
        share(&c, bytes, name);
    else
        c.values = malloc(bytes);
    c.requests = malloc((size_t)c.calls * sizeof(MPI_Request));
    if (!c.values || !c.requests)
        die("out of memory", name);
    check(&c, name);
    return c;
}

static void close_case(Case *c, const char *name)
{
    check(c, name);
    free(c->requests);
    if (c->run == in_shared_memory)
        MPI_Win_free(&c->window);
    else
        free(c->values);
}
