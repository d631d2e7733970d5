/* Times the cases of cases.h in plain MPI, and checks their values.
 *
 *   allreduce CASE...         prints "time CASE SECONDS" for each, and the peak memory
 *   allreduce --turns FOLDER  takes cases as orders from turns.py
 *
 * A time is the median of the slowest rank's samples. */
#include "cases.h"

#include <limits.h>
#include <sys/resource.h>

enum { SAMPLES = 9, SAMPLES_IN_A_TURN = 3, NAME_SIZE = 64 };
static const double sample_seconds = 0.004;

/* Unwrapped, so that the timing's own calls are stock in both runs. */
static double sample(const Case *c, int repeats)
{
    UNWRAPPED(PMPI_Barrier)(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int i = 0; i < repeats; i++)
        c->run(c);
    double seconds = (MPI_Wtime() - start) / repeats;
    UNWRAPPED(PMPI_Allreduce)(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static int calibrate(const Case *c)
{
    int repeats = 1;
    while (sample(c, repeats) * repeats < sample_seconds)
        repeats *= 2;
    return repeats;
}

static double median(const Case *c, int repeats, int count)
{
    double samples[SAMPLES];
    for (int i = 0; i < count; i++)
        samples[i] = sample(c, repeats);
    qsort(samples, (size_t)count, sizeof *samples, ascending);
    return samples[count / 2];
}

static void measure(char **names)
{
    for (; *names; names++) {
        Case c = open_case(*names);
        double seconds = median(&c, calibrate(&c), SAMPLES);
        close_case(&c, *names);
        if (rank == 0)
            printf("time %s %.9g\n", *names, seconds);
    }
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    if (rank == 0)
        printf("memory peak %ld\n", usage.ru_maxrss * 1024);
}

static FILE *open_pipe(const char *folder, const char *name, const char *mode)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s%d", folder, name, rank);
    FILE *pipe = fopen(path, mode);
    if (!pipe)
        die("cannot open it", path);
    return pipe;
}

static void take_turns(const char *folder)
{
    FILE *orders = open_pipe(folder, "go", "r"), *results = open_pipe(folder, "done", "w");
    char order[NAME_SIZE], name[NAME_SIZE] = "4";
    Case c = open_case(name);
    for (int repeats = 0; fgets(order, sizeof order, orders) && *order != '\n';) {
        order[strcspn(order, "\n")] = 0;
        if (!repeats || strcmp(order, name) != 0) {
            close_case(&c, name);
            c = open_case(memcpy(name, order, sizeof name));
            repeats = calibrate(&c);
        }
        /* A call of several milliseconds is not changed by what ran before it. */
        double seconds = median(&c, repeats, repeats > 1 ? SAMPLES_IN_A_TURN : 1);
        repeats = (int)(sample_seconds / seconds) + 1; /* the calibration may have been disturbed */
        fprintf(results, "%.9g True\n", seconds);
        fflush(results);
    }
    close_case(&c, name);
    fclose(orders);
    fclose(results);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc == 3 && !strcmp(argv[1], "--turns"))
        take_turns(argv[2]);
    else
        measure(argv + 1);
    MPI_Finalize();
    return 0;
}
