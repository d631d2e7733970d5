#include "shim/base/ompi.h"
#include "shim/base/symbol.h"

#include <stdio.h>
#include <string.h>

HvdOmpi hvd_ompi;

static void read_version(void)
{
    static char text[8192]; /* MPICH's limit, the largest */
    int length = 0;
    int (*get)(char *, int *) = hvd_symbol_find("PMPI_Get_library_version");
    if (get && get(text, &length) == OMPI_SUCCESS)
        snprintf(hvd_ompi.version, sizeof hvd_ompi.version, "%.*s", (int)strcspn(text, ",\n"), text);
}

bool hvd_ompi_resolve(void)
{
    read_version();
    if (!strstr(hvd_ompi.version, "Open MPI v4.1.") && !strstr(hvd_ompi.version, "Open MPI v5.0."))
        return false;
    size_t missing = 0;
#define RESOLVE(field, symbol)                \
    hvd_ompi.field = hvd_symbol_find(symbol); \
    missing += !hvd_ompi.field;
#define RESOLVE_FUNCTION(name, ...) RESOLVE(name, "PMPI_" #name)
#define RESOLVE_HANDLE(name, symbol) RESOLVE(name, "ompi_" #symbol)
    HVD_OMPI_FUNCTIONS(RESOLVE_FUNCTION)
    HVD_OMPI_HANDLES(RESOLVE_HANDLE)
    return missing == 0;
}
