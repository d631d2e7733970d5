/* Prints verify's figures: the share of the work that was divided, the speed-up and the peak memory. */
#include "launch/verify/verify.h"
#include "shim/base/clock.h"

#include <sys/param.h>

#define MEBIBYTE 1048576.0

/* Returns how many steps the run has. From step `first` on, their times are added to *elapsed. */
static int add_up_steps(const HvdRun *run, int first, int64_t *elapsed)
{
    FILE *file = hvd_run_open(run, HVD_TENSORS_FILE);
    HvdTensorRecord record;
    int steps = 0;
    for (int64_t latest = 0; file && fread(&record, sizeof record, 1, file) == 1; latest = record.step)
        if (record.step != latest && ++steps >= first)
            *elapsed += record.elapsed;
    if (file)
        fclose(file);
    return steps;
}

/* The first steps trace, compile and allocate, so only the later half counts. */
static void print_speed(const HvdRun *alone, const HvdRun *ranks)
{
    int64_t times[2] = {0};
    int last = add_up_steps(alone, INT_MAX, times), first = MAX(3, last - (last - 1) / 2 + 1);
    add_up_steps(alone, first, &times[0]);
    if (add_up_steps(ranks, first, &times[1]) != last || !times[0] || !times[1]) {
        puts("  speed-up  not measured: there are too few steps");
        return;
    }
    int count = last - first + 1;
    printf(
        "  speed-up  %.2f: %.1f ms a step, against %.1f ms alone (mean of the last %d, without recording)\n",
        (double)times[0] / (double)times[1], 1e3 * hvd_seconds(times[1]) / count,
        1e3 * hvd_seconds(times[0]) / count, count);
    if (times[0] > ranks->ranks * times[1])
        puts("            that is more than so many ranks can give, so other work has probably slowed the "
             "run alone");
}

void hvd_figures_print(const HvdRun *alone, const HvdRun *ranks)
{
    printf("  divided   %.0f%% of the work\n", 100 * hvd_run_rank_record(ranks, 0).divided_share);
    print_speed(alone, ranks);
    fputs("  memory    ", stdout);
    for (int rank = 0; rank < ranks->ranks; rank++)
        printf("%s%.0f", rank ? ", " : "", (double)hvd_run_rank_record(ranks, rank).peak_bytes / MEBIBYTE);
    printf(" MiB at the peak of each rank, against %.0f MiB alone\n",
           (double)hvd_run_rank_record(alone, 0).peak_bytes / MEBIBYTE);
}
