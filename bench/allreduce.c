/* Times allreduces in plain MPI, and checks their values. Each argument is a case:
 *
 *   4096        one in-place MPI_Allreduce of that many bytes of fp32
 *   1000x1024   that many MPI_Iallreduce calls, and then MPI_Waitall
 *   pingpong    a round trip of 8 bytes, to show what the shim costs other traffic
 *   churn       a new communicator, one small allreduce on it, and its end
 *
 * Prints "time NAME SECONDS" for each, the median of the slowest rank's samples, and the peak memory. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

enum { SAMPLES = 9 };
static const double sample_seconds = 0.01;

typedef struct Case {
    void (*run)(const struct Case *);
    float *values;
    int calls, count;
    MPI_Request *requests;
} Case;

static int rank, size;

static _Noreturn void die(const char *message, const char *name)
{
    fprintf(stderr, "allreduce: %s: %s\n", name, message);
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

/* Small whole numbers, whose sums are exact even in bf16. */
static void check(const Case *c, const char *name)
{
    size_t total = (size_t)c->calls * (size_t)c->count;
    for (size_t i = 0; i < total; i++)
        c->values[i] = (float)(i % 13 + (size_t)rank);
    c->run(c);
    int rank_sum = size * (size - 1) / 2;
    for (size_t i = 0; i < total && c->run != pingpong; i++)
        if (c->values[i] != (float)((int)(i % 13) * size + rank_sum))
            die("wrong sum", name);
    /* Zeros stay finite however often they are summed. */
    memset(c->values, 0, total * sizeof(float));
}

/* PMPI_, so that the timing's own calls are stock in both runs. */
static double sample(const Case *c, int repeats)
{
    PMPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int i = 0; i < repeats; i++)
        c->run(c);
    double seconds = (MPI_Wtime() - start) / repeats;
    PMPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static Case parse(const char *name)
{
    if (!strcmp(name, "pingpong") || !strcmp(name, "churn"))
        return (Case){.run = name[0] == 'p' ? pingpong : churn, .calls = 1, .count = 2};
    char *end = NULL;
    long calls = 1, bytes = strtol(name, &end, 10);
    Case c = {.run = *end == 'x' ? nonblocking : blocking};
    if (*end == 'x') {
        calls = bytes;
        bytes = strtol(end + 1, &end, 10);
    }
    if (*end || calls < 1 || calls > 1000000 || bytes < 4 || bytes > 1L << 32)
        die("expected BYTES (4 to 2^32), CALLSxBYTES, pingpong or churn", name);
    c.calls = (int)calls;
    c.count = (int)(bytes / 4);
    return c;
}

static void measure(const char *name)
{
    Case c = parse(name);
    c.values = malloc((size_t)c.calls * (size_t)c.count * sizeof(float));
    c.requests = malloc((size_t)c.calls * sizeof(MPI_Request));
    if (!c.values || !c.requests)
        die("out of memory", name);
    check(&c, name);
    int repeats = 1;
    while (sample(&c, repeats) * repeats < sample_seconds)
        repeats *= 2;
    double samples[SAMPLES];
    for (int i = 0; i < SAMPLES; i++)
        samples[i] = sample(&c, repeats);
    check(&c, name);
    qsort(samples, SAMPLES, sizeof *samples, ascending);
    if (rank == 0)
        printf("time %s %.9g\n", name, samples[SAMPLES / 2]);
    free(c.requests);
    free(c.values);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int i = 1; i < argc; i++)
        measure(argv[i]);
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    if (rank == 0)
        printf("memory peak %ld\n", usage.ru_maxrss * 1024);
    MPI_Finalize();
    return 0;
}
