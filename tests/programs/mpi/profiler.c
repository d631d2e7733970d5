/* A PMPI tool, which names each allreduce that it sees. */
#include <stdint.h>
#include <stdio.h>

typedef uintptr_t Word;

int PMPI_Allreduce(Word, Word, Word, Word, Word, Word);

int MPI_Allreduce(Word a, Word b, Word c, Word d, Word e, Word f)
{
    fputs("profiled\n", stderr);
    return PMPI_Allreduce(a, b, c, d, e, f);
}
