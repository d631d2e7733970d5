/* Steps of a made-up training, for autotune.py:
 *
 *   steps blocking|nonblocking TENSORS FLOATS MICROSECONDS SECONDS [FOLDER]
 *
 * Each tensor takes MICROSECONDS to compute, and every 16th is 16 times as large. It prints the median step.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_STEPS = 1 << 20, LARGE = 16 };

static int rank, size, blocks, tensors, floats;
static double compute, times[MOST_STEPS];
static float *values;
static MPI_Request *requests;

static int by_size(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static int count_of(int tensor)
{
    return tensor % LARGE == LARGE - 1 ? floats * LARGE : floats;
}

static void take_step(int step)
{
    float *next = values;
    for (int tensor = 0; tensor < tensors; next += count_of(tensor++)) {
        for (double until = compute ? MPI_Wtime() + compute : 0; until && MPI_Wtime() < until;)
            continue;
        for (int i = 0, count = count_of(tensor); i < count; i++)
            next[i] = (float)(rank + (step + tensor + i) % 64);
        if (blocks)
            MPI_Allreduce(MPI_IN_PLACE, next, count_of(tensor), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        else
            MPI_Iallreduce(MPI_IN_PLACE, next, count_of(tensor), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD,
                           &requests[tensor]);
    }
    MPI_Waitall(blocks ? 0 : tensors, requests, MPI_STATUSES_IGNORE);
    int wrong = 0, base = size * (size - 1) / 2;
    next = values;
    for (int tensor = 0; tensor < tensors; next += count_of(tensor++))
        for (int i = 0, count = count_of(tensor); i < count; i++)
            wrong |= next[i] != (float)(base + size * ((step + tensor + i) % 64));
    if (wrong && fprintf(stderr, "a sum is wrong in step %d\n", step))
        MPI_Abort(MPI_COMM_WORLD, 1);
}

static double median_step(double seconds)
{
    int steps = 0;
    double end = MPI_Wtime() + seconds;
    for (int goes_on = 1; goes_on && steps < MOST_STEPS; steps++) {
        double start = MPI_Wtime();
        take_step(steps);
        goes_on = MPI_Wtime() < end || steps < 2;
        MPI_Allreduce(MPI_IN_PLACE, &goes_on, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
        times[steps] = MPI_Wtime() - start;
    }
    qsort(times, (size_t)steps, sizeof *times, by_size);
    return times[steps / 2];
}

static FILE *open_pipe(const char *folder, const char *kind, const char *mode)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/%s%d", folder, kind, rank);
    FILE *file = fopen(path, mode);
    if (!file)
        MPI_Abort(MPI_COMM_WORLD, 2);
    return file;
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc < 6)
        return MPI_Abort(MPI_COMM_WORLD, 2);
    blocks = !strcmp(argv[1], "blocking");
    tensors = (int)strtol(argv[2], NULL, 10);
    floats = (int)strtol(argv[3], NULL, 10);
    compute = strtod(argv[4], NULL) / 1e6;
    values = calloc(2 * (size_t)tensors * (size_t)floats, sizeof *values);
    requests = calloc((size_t)tensors, sizeof(MPI_Request));
    double seconds = strtod(argv[5], NULL);
    if (argc > 6) {
        FILE *orders = open_pipe(argv[6], "go", "r"), *results = open_pipe(argv[6], "done", "w");
        for (char order[16]; fgets(order, sizeof order, orders) && *order != '\n'; fflush(results))
            fprintf(results, "%.9f right\n", median_step(seconds));
    } else if ((seconds = median_step(seconds)) && !rank) {
        printf("time step %.9f\n", seconds);
    }
    return MPI_Finalize();
}
