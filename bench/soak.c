/* soak OPERATIONS: a seeded mix of blocking and nonblocking allreduces of changing sizes, new communicators,
 * messages and calls that the shim passes on, with the sums checked. After each tenth it prints
 * "OPERATIONS RESIDENT_BYTES DESCRIPTORS THREADS": the most that any rank has. */
#include "cases.h"
#include "tests/support/random.h"

#include <dirent.h>
#include <unistd.h>

enum { REPORTS = 10 };

static long count_entries(const char *path)
{
    long count = -2; /* . and .. */
    DIR *folder = opendir(path);
    if (!folder)
        die("cannot list it", path);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static long resident_bytes(void)
{
    char line[128] = "", *second = NULL;
    FILE *file = fopen("/proc/self/statm", "r");
    if (!file || !fgets(line, sizeof line, file) || !(second = strchr(line, ' ')))
        die("cannot read it", "/proc/self/statm");
    fclose(file);
    return strtol(second, NULL, 10) * sysconf(_SC_PAGESIZE);
}

static void report(long operations)
{
    long use[] = {resident_bytes(), count_entries("/proc/self/fd"), count_entries("/proc/self/task")};
    UNWRAPPED(PMPI_Allreduce)(MPI_IN_PLACE, use, 3, MPI_LONG, MPI_MAX, MPI_COMM_WORLD);
    if (rank == 0)
        printf("%ld %ld %ld %ld\n", operations, use[0], use[1], use[2]);
}

/* Returns how many operations that was. */
static int run_a_part(Case c, uint64_t *seed, const char *name)
{
    c.calls = 1 + random_below(seed, c.calls);
    c.count = 1 + random_below(seed, c.count);
    check(&c, name);
    int all = 1;
    MPI_Allreduce(MPI_IN_PLACE, &all, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
    return c.calls + 1;
}

int main(int argc, char **argv)
{
    static const char *const names[] = {"64",      "4096",     "65536", "40x256",
                                        "8x16384", "pingpong", "churn", "6000000"};
    enum { COMMON = 6, ALL = sizeof names / sizeof *names };
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    long wanted = argc == 2 ? strtol(argv[1], NULL, 10) : 0, done = 0;
    if (wanted < REPORTS)
        die("expected a number of operations", "soak");
    Case cases[ALL];
    for (int i = 0; i < ALL; i++)
        cases[i] = open_case(names[i]);
    uint64_t seed = 1;
    for (int tenth = 1; tenth <= REPORTS; tenth++) {
        while (done < wanted * tenth / REPORTS) {
            int which = random_below(&seed, random_below(&seed, 20) ? COMMON : ALL);
            done += run_a_part(cases[which], &seed, names[which]);
        }
        report(done);
    }
    for (int i = 0; i < ALL; i++)
        close_case(&cases[i], names[i]);
    MPI_Finalize();
    return 0;
}
