/* A job whose last rank goes wrong: faulty FAULT blocking|nonblocking COUNT */
#include "tests/mpi/check.h"

#include <fcntl.h>
#include <malloc.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static float values[1 << 21];

static void reduce(const char *style, int count, MPI_Datatype type, MPI_Op op)
{
    MPI_Request request;
    if (!strcmp(style, "blocking")) {
        MPI_Allreduce(MPI_IN_PLACE, values, count, type, op, MPI_COMM_WORLD);
        return;
    }
    MPI_Iallreduce(MPI_IN_PLACE, values, count, type, op, MPI_COMM_WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static __attribute__((noinline)) void lose_the_way(void)
{
    for (volatile int lost = 1; lost;)
        pause();
}

/* It flushes its figures with malloc's lock held, and the pipe is full. */
static void stick_in_malloc(void)
{
    int ends[2];
    REQUIRE(pipe2(ends, O_NONBLOCK) == 0);
    while (write(ends[1], values, 4096) > 0)
        continue;
    fcntl(ends[1], F_SETFL, 0);
    stderr = fdopen(ends[1], "w");
    setbuf(stderr, NULL);
    malloc_stats();
}

/* A signal must neither cut it short nor start it anew. */
static void dawdle(void)
{
    REQUIRE(poll(NULL, 0, 450) == 0 && usleep(450000) == 0);
}

/* Legal, but the ranks' ledgers for the two copies are crossed. */
static void use_copies(int is_last)
{
    MPI_Comm copies[2];
    MPI_Request requests[2];
    for (int i = 0; i < 2; i++)
        MPI_Comm_dup(MPI_COMM_WORLD, &copies[i]);
    for (int i = 0; i < 2; i++)
        MPI_Iallreduce(MPI_IN_PLACE, &values[i], 1, MPI_FLOAT, MPI_SUM, copies[i ^ is_last], &requests[i]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    MPI_Allreduce(MPI_IN_PLACE, values, 7, MPI_FLOAT, MPI_SUM, copies[0]);
    if (is_last)
        dawdle();
    MPI_Allreduce(MPI_IN_PLACE, values, 100, MPI_FLOAT, MPI_SUM, copies[1]);
}

static void leave_one_open(int is_last, const char *style)
{
    MPI_Comm copy;
    MPI_Request request;
    float own = 0;
    MPI_Comm_dup(MPI_COMM_WORLD, &copy);
    for (int i = 0; i <= 20; i++) {
        if (i == 20 * is_last)
            MPI_Iallreduce(MPI_IN_PLACE, &own, 1, MPI_FLOAT, MPI_SUM, copy, &request);
        usleep(50000);
        reduce(style, 1, MPI_FLOAT, MPI_SUM);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv)
{
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    REQUIRE(argc == 4);
    const char *fault = rank == size - 1 ? argv[1] : "", *style = argv[2];
    int count = (int)strtol(argv[3], NULL, 10);
    /* Enough for the cache to expect one more. */
    for (int i = 0; i < 5; i++)
        reduce(style, count, MPI_FLOAT, MPI_SUM);

    struct timespec now;
    if (*fault && clock_gettime(CLOCK_REALTIME, &now) == 0)
        fprintf(stderr, "fault at %ld.%09ld\n", (long)now.tv_sec, now.tv_nsec);
    if (!strcmp(argv[1], "copies"))
        use_copies(*fault != 0);
    if (!strcmp(argv[1], "open"))
        leave_one_open(*fault != 0, style);
    MPI_Request forgotten;
    if (!strcmp(fault, "posts")) {
        MPI_Iallreduce(MPI_IN_PLACE, values, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD, &forgotten);
        lose_the_way();
    }
    if (!strcmp(fault, "slow"))
        dawdle();
    if (!strcmp(fault, "stuck"))
        lose_the_way();
    if (!strcmp(fault, "malloc"))
        stick_in_malloc();
    if (!strcmp(fault, "stopped"))
        raise(SIGSTOP);
    if (!strcmp(fault, "killed"))
        raise(SIGKILL);
    if (!strcmp(fault, "forgets"))
        MPI_Iallreduce(MPI_IN_PLACE, values, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &forgotten);
    if (strcmp(fault, "leaves") != 0 && strcmp(argv[1], "forgets") != 0) {
        if (!strcmp(fault, "logical"))
            reduce(style, count, MPI_INT, MPI_LAND);
        reduce(style, strcmp(fault, "count") ? count : COUNT_OF(values),
               strcmp(fault, "type") ? MPI_FLOAT : MPI_INT, strcmp(fault, "op") ? MPI_SUM : MPI_MAX);
        printf("finished\n");
        fflush(stdout);
    }
    MPI_Finalize();
    return 0;
}
