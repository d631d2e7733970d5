/* What one run of each case of cases.h sends, by Open MPI 5's own monitoring (pml_monitoring_enable = 1).
 * Prints "CASE MESSAGES BYTES" for each: the most that any rank sends. */
#include "cases.h"

enum { MOST_RANKS = 1024, WARM_UPS = 2 };

static MPI_T_pvar_session session;

static MPI_T_pvar_handle open_counter(const char *name)
{
    MPI_T_pvar_handle handle = MPI_T_PVAR_HANDLE_NULL;
    MPI_Comm world = MPI_COMM_WORLD;
    int index = 0, count = 0;
    if (size > MOST_RANKS || MPI_T_pvar_get_index(name, MPI_T_PVAR_CLASS_SIZE, &index) ||
        MPI_T_pvar_handle_alloc(session, index, &world, &handle, &count) || MPI_T_pvar_start(session, handle))
        die("this needs Open MPI 5's monitoring", name);
    return handle;
}

static size_t read_counter(MPI_T_pvar_handle handle)
{
    size_t to_each[MOST_RANKS] = {0}, total = 0;
    MPI_T_pvar_read(session, handle, to_each);
    for (int peer = 0; peer < size; peer++)
        total += to_each[peer];
    return total;
}

int main(int argc, char **argv)
{
    int level = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_T_init_thread(MPI_THREAD_SINGLE, &level);
    MPI_T_pvar_session_create(&session);
    MPI_T_pvar_handle messages = open_counter("pml_monitoring_messages_count"),
                      bytes = open_counter("pml_monitoring_messages_size");
    for (int i = 1; i < argc; i++) {
        Case c = open_case(argv[i]);
        for (int run = 0; run < WARM_UPS; run++)
            c.run(&c);
        size_t before[] = {read_counter(messages), read_counter(bytes)};
        close_case(&c, argv[i]);
        unsigned long sent[] = {read_counter(messages) - before[0], read_counter(bytes) - before[1]};
        UNWRAPPED(PMPI_Allreduce)(MPI_IN_PLACE, sent, 2, MPI_UNSIGNED_LONG, MPI_MAX, MPI_COMM_WORLD);
        if (rank == 0)
            printf("%s %lu %lu\n", argv[i], sent[0], sent[1]);
    }
    MPI_T_pvar_session_free(&session);
    MPI_T_finalize();
    MPI_Finalize();
    return 0;
}
