/* For MPI programs that know nothing of the shim. */
#pragma once

#include "tests/support/unwrapped.h"

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

typedef struct {
    const char *name;
    void (*run)(void);
} Case;

#define CASE(name)  \
    {               \
#name, name \
    }

static inline void run_case(const char *name, const Case *cases, int count)
{
    int which = 0;
    while (which < count && strcmp(name, cases[which].name) != 0)
        which++;
    REQUIRE(which < count);
    cases[which].run();
}
