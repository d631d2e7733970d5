/* Finds libtorch's functions, and tries each layout that we rely on with objects whose contents we know. */
#include "intercept/libtorch/internal.h"

#include <stdio.h>

enum { SEARCHED_BYTES = 256, ROWS = 37, COLUMNS = 29 };

extern HvdTorchHook *hvd_first_hook[] __asm__("__start_hvd_hooks"),
    *hvd_end_of_hooks[] __asm__("__stop_hvd_hooks");

static void *find(const char *name, const char *other_name)
{
    void *function = hvd_symbol_next(name);
    return function || !other_name ? function : hvd_symbol_next(other_name);
}

void *hvd_torch_real(HvdTorchHook *hook)
{
    void *real = atomic_load_explicit(&hook->real, memory_order_relaxed);
    if (!real)
        hook->real = real = find(hook->name, hook->other_name);
    return real ? real : hvd_symbol_resolve(&hook->real, hook->name);
}

static const char *missing_function(void)
{
#define RESOLVE(field, Result, parameters, name, other_name) \
    if (!(hvd_torch.field = find(name, other_name)))         \
        return name;
    HVD_TORCH_FUNCTIONS(RESOLVE)
    for (HvdTorchHook **hook = hvd_first_hook; hook != hvd_end_of_hooks; hook++)
        if (!find((*hook)->name, (*hook)->other_name))
            return (*hook)->name;
    static const char *const codes[TORCH_TYPES] = {"h",
                                                   "a",
                                                   "s",
                                                   "i",
                                                   "l",
                                                   "N3c104HalfE",
                                                   "f",
                                                   "d",
                                                   [9] = "N3c107complexIfEE",
                                                   "N3c107complexIdEE",
                                                   "b",
                                                   [TORCH_BFLOAT16] = "N3c108BFloat16E"};
    static char name[96];
    for (int type = 0; type < TORCH_TYPES; type++) {
        snprintf(name, sizeof name, "_ZNK2at10TensorBase8data_ptrI%sEEPT_v", codes[type] ? codes[type] : "");
        if (codes[type] && !(hvd_torch.data[type] = find(name, NULL)))
            return name;
    }
    hvd_torch.undefined = hvd_symbol_find("_ZN3c1019UndefinedTensorImpl10_singletonE");
    return hvd_torch.undefined ? NULL : "c10::UndefinedTensorImpl::_singleton";
}

static void *word_at(Tensor tensor, size_t offset)
{
    return *(void **)((char *)tensor + offset);
}

/* The type follows the number of elements. */
static bool find_type(Tensor doubles, Tensor longs)
{
    size_t at = sizeof(void *);
    while (at < SEARCHED_BYTES && (intptr_t)word_at(doubles, at) != (intptr_t)ROWS * COLUMNS)
        at += sizeof(void *);
    hvd_torch.type_at = at + sizeof(int64_t);
    return at < SEARCHED_BYTES && hvd_tensor_count(longs) == ROWS && hvd_tensor_type(longs) == TORCH_LONG &&
           hvd_tensor_type(doubles) == TORCH_DOUBLE;
}

static bool sizes_fit(Tensor tensor)
{
    Ints sizes = hvd_torch.sizes(tensor), strides = hvd_torch.strides(tensor);
    return sizes.count == 2 && strides.count == 2 && sizes.items[1] == COLUMNS &&
           strides.items[0] == COLUMNS && hvd_tensor_is_plain(tensor);
}

/* Checks that libtorch can release a reference that we have added. */
static bool counts_fit(Tensor tensor)
{
    if (hvd_use_count(tensor) != 1 || *hvd_torch.gradient(hvd_torch.bin) != hvd_torch.undefined)
        return false;
    *hvd_torch.gradient(hvd_torch.bin) = hvd_tensor_share(tensor);
    hvd_torch.set_autograd_meta(hvd_torch.bin, &(void *){NULL});
    return hvd_use_count(tensor) == 1;
}

/* The storage is the first word that a tensor shares with its alias, but not with an unrelated tensor. */
static bool find_storage(Tensor tensor, Tensor unrelated)
{
    Tensor alias;
    hvd_torch.detach(&alias, &tensor);
    size_t at = 2 * sizeof(void *);
    while (at < hvd_torch.type_at &&
           (word_at(tensor, at) != word_at(alias, at) || word_at(tensor, at) == word_at(unrelated, at)))
        at += sizeof(void *);
    hvd_torch.storage_at = at;
    bool shared = at <= 4 * sizeof(void *) && hvd_tensor_shares_memory(tensor);
    hvd_tensor_drop(&alias);
    return shared && !hvd_tensor_shares_memory(tensor);
}

/* An optional is its value and a flag, in either order. A sampler shows which. */
static bool find_flag(void)
{
    void *sampler[16] = {0}, *batch[8] = {0};
    hvd_torch.create_sampler(sampler, ROWS);
    hvd_torch.sampler_next(batch, sampler, COLUMNS);
    hvd_torch.flag_first = *(uint8_t *)batch == 1; /* no pointer is odd */
    HvdVector *indices = (HvdVector *)(batch + hvd_torch.flag_first);
    if (HVD_VECTOR_LENGTH(indices, size_t) != COLUMNS ||
        *(uint8_t *)(batch + (hvd_torch.flag_first ? 0 : 3)) != 1)
        return false;
    bool counts_up = ((size_t *)indices->begin)[COLUMNS - 1] == COLUMNS - 1;
    hvd_torch.operator_delete(indices->begin);
    return counts_up;
}

/* Checks that a tuple lies in reverse order, and that libtorch can read an optional that we make. */
static bool arguments_fit(Tensor matrix)
{
    OWNED Tensor threes = hvd_tensor_filled_like(matrix, 3);
    OWNED Tensor row = hvd_tensor_empty((Ints){(int64_t[]){COLUMNS}, 1}, TORCH_DOUBLE);
    OWNED Tensor running = hvd_tensor_filled_like(row, 1);
    OptionalTensor given = hvd_optional(running), none = hvd_optional(NULL);
    Tensor results[2];
    hvd_torch.moments(results, &threes, &given, &none, 0.5);
    OWNED Tensor variance = results[0];
    OWNED Tensor mean = results[1];
    return *(double *)hvd_tensor_array(mean).data == 3 && *(double *)hvd_tensor_array(variance).data == 0 &&
           *(double *)hvd_tensor_array(running).data == 2;
}

const char *hvd_torch_examine(void)
{
    static char problem[512];
    const char *missing = missing_function();
    if (missing) {
        snprintf(problem, sizeof problem, "it lacks %s", missing);
        return problem;
    }
    hvd_torch.number = hvd_tensor_empty((Ints){0}, TORCH_DOUBLE);
    hvd_torch.bin = hvd_tensor_empty((Ints){0}, TORCH_DOUBLE);
    Tensor matrix = hvd_tensor_empty((Ints){(int64_t[]){ROWS, COLUMNS}, 2}, TORCH_DOUBLE),
           longs = hvd_tensor_empty((Ints){(int64_t[]){ROWS}, 1}, TORCH_LONG);
    if (!find_type(matrix, longs) || !sizes_fit(matrix))
        return "its tensors keep their sizes and types in another way";
    if (!counts_fit(matrix) || !find_storage(matrix, longs))
        return "its tensors count their references in another way";
    if (!find_flag() || !arguments_fit(matrix))
        return "its optionals, vectors or tuples are not those of libstdc++";
    if (!hvd_norm_is_reached(matrix))
        return "it binds its calls within itself, where they cannot be intercepted";
    hvd_tensor_drop(&matrix);
    hvd_tensor_drop(&longs);
    return NULL;
}
