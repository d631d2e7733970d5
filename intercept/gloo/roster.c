/* Whether every rank of a group has the shim. A rank without it would take any message of ours for one of the
 * program's, so each signs in the group's c10d store instead, before it connects. */
#include "intercept/gloo/internal.h"
#include "shim/base/symbol.h"
#include "shim/base/version.h"

#include <stdio.h>

enum { VTABLE_HEADER = 2, MOST_METHODS = 16 };

static int add_method = -1;
static bool is_cxx11;
static ptrdiff_t build; /* ranks with different builds of PyTorch might not all pass our checks */

/* Store::add has the same place in every store's table as in PrefixStore's. */
static void find_add(void)
{
    void **table = hvd_symbol_find("_ZTVN4c10d11PrefixStoreE");
    void *add =
        hvd_symbol_find("_ZN4c10d11PrefixStore3addERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEl");
    is_cxx11 = add;
    add = add ? add : hvd_symbol_find("_ZN4c10d11PrefixStore3addERKSsl");
    char *enqueue = hvd_symbol_next(HVD_GLOO_ENQUEUE), *allreduce = hvd_symbol_next(HVD_GLOO_ALLREDUCE);
    if (!table || !add || !enqueue || !allreduce)
        return;
    build = enqueue - allreduce;
    for (int method = 0; method < MOST_METHODS && add_method < 0; method++)
        if (table[VTABLE_HEADER + method] == add)
            add_method = method;
}

static int64_t add(void *store, int rank, int64_t amount)
{
    char text[64];
    snprintf(text, sizeof text, "hvdshim/%d/%td/%d", HVD_PROTOCOL, build, rank);
    HVD_FINALLY(hvd_string_destroy) HvdString key;
    hvd_string_create(&key, is_cxx11, text);
    return ((int64_t(*)(void *, void *, int64_t))(*(void ***)store)[add_method])(store, key.words, amount);
}

bool hvd_gloo_sign(void *store, int rank)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_add);
    return add_method >= 0 && add(store, rank, 1) > 0;
}

bool hvd_gloo_all_signed(void *store, int size)
{
    int rank = 0;
    while (rank < size && add(store, rank, 0) > 0)
        rank++;
    return rank == size;
}
