/* MPI's predefined types and operations, in our terms. */
#include "intercept/mpi/internal.h"
#include "shim/base/symbol.h"

#include <stdio.h>

typedef enum { SIGNED, UNSIGNED, REAL, COMPLEX, LONG_REAL, LONG_COMPLEX } Family;

/* Commonest first. Sizes are asked of MPI, because those of the Fortran types depend on how it was built. */
static const struct {
    const char *name;
    Family family;
} predefined[] = {
    {"float", REAL},
    {"double", REAL},
    {"int", SIGNED},
    {"long", SIGNED},
    {"long_long_int", SIGNED},
    {"int64_t", SIGNED},
    {"int32_t", SIGNED},
    {"int16_t", SIGNED},
    {"int8_t", SIGNED},
    {"short", SIGNED},
    {"signed_char", SIGNED},
    {"aint", SIGNED},
    {"offset", SIGNED},
    {"count", SIGNED},
    {"unsigned", UNSIGNED},
    {"unsigned_long", UNSIGNED},
    {"unsigned_long_long", UNSIGNED},
    {"unsigned_short", UNSIGNED},
    {"unsigned_char", UNSIGNED},
    {"uint64_t", UNSIGNED},
    {"uint32_t", UNSIGNED},
    {"uint16_t", UNSIGNED},
    {"uint8_t", UNSIGNED},
    {"short_float", REAL},
    {"long_double", LONG_REAL},
    {"c_float_complex", COMPLEX},
    {"c_complex", COMPLEX},
    {"c_double_complex", COMPLEX},
    {"c_long_double_complex", LONG_COMPLEX},
    {"cxx_cplex", COMPLEX},
    {"cxx_dblcplex", COMPLEX},
    {"cxx_ldblcplex", LONG_COMPLEX},
    {"integer", SIGNED},
    {"integer1", SIGNED},
    {"integer2", SIGNED},
    {"integer4", SIGNED},
    {"integer8", SIGNED},
    {"real", REAL},
    {"real4", REAL},
    {"real8", REAL},
    {"dblprec", REAL},
    {"cplex", COMPLEX},
    {"dblcplex", COMPLEX},
    {"complex8", COMPLEX},
    {"complex16", COMPLEX},
};

enum { PREDEFINED = sizeof predefined / sizeof *predefined };

static struct {
    MpiHandle handle;
    HvdType type;
} known[PREDEFINED];
static int known_count;

static bool match(Family family, size_t size, HvdType *type)
{
    static const struct {
        Family family;
        HvdType type;
    } ours[] = {
        {SIGNED, HVD_I8},    {SIGNED, HVD_I16},   {SIGNED, HVD_I32},
        {SIGNED, HVD_I64},   {UNSIGNED, HVD_U8},  {UNSIGNED, HVD_U16},
        {UNSIGNED, HVD_U32}, {UNSIGNED, HVD_U64}, {REAL, HVD_F16},
        {REAL, HVD_F32},     {REAL, HVD_F64},     {LONG_REAL, HVD_LONG_DOUBLE},
        {COMPLEX, HVD_C64},  {COMPLEX, HVD_C128}, {LONG_COMPLEX, HVD_LONG_COMPLEX},
    };
    for (size_t i = 0; i < sizeof ours / sizeof *ours; i++) {
        *type = ours[i].type;
        if (ours[i].family == family && hvd_type_size(*type) == size)
            return true;
    }
    return false;
}

void hvd_mpi_types_setup(void)
{
    for (int i = 0; i < PREDEFINED; i++) {
        char symbol[64];
        snprintf(symbol, sizeof symbol, "ompi_mpi_%s", predefined[i].name);
        MpiHandle handle = hvd_symbol_find(symbol);
        int size = 0;
        if (handle && hvd_ompi.Type_size(handle, &size) == OMPI_SUCCESS &&
            match(predefined[i].family, (size_t)size, &known[known_count].type))
            known[known_count++].handle = handle;
    }
}

HvdEntry hvd_mpi_describe(int count, MpiHandle type, MpiHandle op)
{
    const MpiHandle ops[] = {hvd_ompi.sum, hvd_ompi.product, hvd_ompi.min, hvd_ompi.max};
    int i = 0, j = HVD_SUM;
    while (i < known_count && known[i].handle != type)
        i++;
    while (j <= HVD_MAX && ops[j] != op)
        j++;
    return (HvdEntry){.count = (uint64_t)count,
                      .type = (uint8_t)(i < known_count ? (int)known[i].type : HVD_OTHER_TYPE),
                      .op = (uint8_t)(j <= HVD_MAX ? j : HVD_OTHER_OP)};
}
