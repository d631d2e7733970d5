/* A job whose last rank goes wrong: faulty FAULT STYLE COUNT
 * The style is blocking or nonblocking for an allreduce, or one that `meet` knows. */
#include "tests/programs/mpi/check.h"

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

/* Returns false if the style is an allreduce's. */
static int meet(const char *style, int size)
{
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Comm copy;
    if (!strcmp(style, "barrier"))
        MPI_Barrier(MPI_COMM_WORLD);
    else if (!strcmp(style, "broadcast"))
        MPI_Bcast(values, 1, MPI_FLOAT, size - 1, MPI_COMM_WORLD);
    else if (!strcmp(style, "allgather"))
        MPI_Iallgather(MPI_IN_PLACE, 0, MPI_FLOAT, values, 1, MPI_FLOAT, MPI_COMM_WORLD, &request);
    else if (!strcmp(style, "dup"))
        MPI_Comm_dup(MPI_COMM_WORLD, &copy);
    else
        return !strcmp(style, "nothing");
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    return 1;
}

static void call(const char *style, int count, MPI_Datatype type, MPI_Op op)
{
    int size;
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (!meet(style, size))
        reduce(style, count, type, op);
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
    REQUIRE(poll(NULL, 0, 900) == 0 && usleep(900000) == 0);
}

/* Nor may it cut short a write to a slow reader. */
static void write_slowly(void)
{
    FILE *reader = popen("sleep 2; cat >/dev/null", "w");
    REQUIRE(write(fileno(reader), values, sizeof values) == sizeof values && pclose(reader) == 0);
}

static __attribute__((noinline)) void spin(void)
{
    for (volatile int lost = 1; lost;)
        continue;
}

static void stop_for_a_while(void)
{
    timer_t timer;
    REQUIRE(timer_create(CLOCK_MONOTONIC,
                         &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGCONT},
                         &timer) == 0);
    REQUIRE(timer_settime(timer, 0, &(struct itimerspec){.it_value = {5, 0}}, NULL) == 0);
    raise(SIGSTOP);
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
        usleep(100000);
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
        call(style, count, MPI_FLOAT, MPI_SUM);

    struct timespec now;
    if (*fault && clock_gettime(CLOCK_REALTIME, &now) == 0)
        fprintf(stderr, "fault at %ld.%09ld\n", (long)now.tv_sec, now.tv_nsec);
    if (!strcmp(argv[1], "ignored")) {
        MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
        count += rank == 0;
        if (rank == 0 && !strcmp(style, "blocking")) /* so that the failure follows the warning */
            dawdle();
    }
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
    if (!strcmp(fault, "writes"))
        write_slowly();
    if (!strcmp(fault, "spins"))
        spin();
    if (!strcmp(fault, "stuck"))
        lose_the_way();
    if (!strcmp(fault, "receives"))
        MPI_Recv(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (!strcmp(fault, "cut"))
        REQUIRE(sleep(1) == 0 && system("ip link set net0 down") == 0);
    if (!strcmp(fault, "debugged"))
        stop_for_a_while();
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
        call(style, strcmp(fault, "count") ? count : COUNT_OF(values),
             strcmp(fault, "type") ? MPI_FLOAT : MPI_INT, strcmp(fault, "op") ? MPI_SUM : MPI_MAX);
        printf("finished\n");
        fflush(stdout);
    }
    MPI_Finalize();
    return 0;
}
