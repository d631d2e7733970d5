#include "shim/bindings/mpi.h"
#include "shim/base/symbol.h"

#include <dlfcn.h>
#include <fnmatch.h>
#include <link.h>
#include <stdio.h>

HvdMpi hvd_mpi;

static void read_version(void)
{
    static char text[8192]; /* MPICH's limit, the largest */
    int length = 0;
    int (*get)(char *, int *) = hvd_symbol_find("PMPI_Get_library_version");
    if (!get || get(text, &length) != HVD_MPI_SUCCESS)
        return;
    text[strcspn(text, ",\n")] = '\0';
    const char *label = strstr(text, "Version:"); /* MPICH's way */
    snprintf(hvd_mpi.version, sizeof hvd_mpi.version, "%.*s%s", label ? (int)(label - text) : length, text,
             label ? label + strspn(label, "Version: \t") : "");
}

/* All libraries with MPICH's ABI use the soname version 12. MPICH's build for the MPI 5 ABI does not. */
static bool has_mpich_abi(void)
{
    Dl_info library;
    const ElfW(Dyn) *name = NULL;
    struct link_map *map = NULL;
    const char *strings = NULL;
    if (!dladdr1(hvd_symbol_find("PMPI_Get_library_version"), &library, (void **)&map, RTLD_DL_LINKMAP))
        return false;
    for (const ElfW(Dyn) *entry = map->l_ld; entry->d_tag != DT_NULL; entry++) {
        strings = entry->d_tag == DT_STRTAB ? hvd_mpi_pointer(entry->d_un.d_ptr) : strings;
        name = entry->d_tag == DT_SONAME ? entry : name;
    }
    return strings && name && fnmatch("libmpi*.so.12", strings + name->d_un.d_val, 0) == 0 &&
           !strstr(hvd_mpi.version, "Open MPI");
}

MpiHandle hvd_mpi_predefined(const char *open_mpi_symbol, uint32_t mpich_number)
{
    return hvd_mpi.is_mpich ? hvd_mpi_pointer(mpich_number) : hvd_symbol_find(open_mpi_symbol);
}

bool hvd_mpi_resolve(void)
{
    read_version();
    hvd_mpi.is_mpich = has_mpich_abi();
    if (!hvd_mpi.is_mpich && !strstr(hvd_mpi.version, "Open MPI v4.1.") &&
        !strstr(hvd_mpi.version, "Open MPI v5.0."))
        return false;
    size_t missing = 0;
#define RESOLVE_FUNCTION(name, ...) missing += !(hvd_mpi.name = hvd_symbol_next("PMPI_" #name));
#define RESOLVE_HANDLE(name, symbol, number) \
    missing += !(hvd_mpi.name = hvd_mpi_predefined("ompi_" #symbol, number));
#define RESOLVE_CONSTANT(Type, name, open_mpi, mpich) hvd_mpi.name = hvd_mpi.is_mpich ? (mpich) : (open_mpi);
    HVD_MPI_FUNCTIONS(RESOLVE_FUNCTION)
    HVD_MPI_HANDLES(RESOLVE_HANDLE)
    HVD_MPI_CONSTANTS(RESOLVE_CONSTANT)
    return missing == 0;
}
