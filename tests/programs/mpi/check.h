/* For MPI programs that know nothing of the shim. */
#pragma once

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

static inline void require(int holds, const char *condition, int line)
{
    if (holds)
        return;
    fprintf(stderr, "FAILED at line %d: %s\n", line, condition);
    MPI_Abort(MPI_COMM_WORLD, 99);
    exit(99);
}

#define REQUIRE(condition) require(!!(condition), #condition, __LINE__)
