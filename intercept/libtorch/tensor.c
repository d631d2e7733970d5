/* Helpers for tensors, built on libtorch's own operators wherever there is one. */
#include "intercept/libtorch/sharded/sharded.h"

HvdTorch hvd_torch;

static const HvdType types[TORCH_TYPES] = {
    HVD_U8,  HVD_I8,  HVD_I16,       HVD_I32,  HVD_I64, HVD_F16,
    HVD_F32, HVD_F64, [9] = HVD_C64, HVD_C128, HVD_U8,  [TORCH_BFLOAT16] = HVD_BF16};

/* The reference count follows the pointer to the virtual table. */
static _Atomic uint32_t *counter(const void *counted)
{
    return (_Atomic uint32_t *)((void **)counted + 1);
}

uint32_t hvd_use_count(const void *counted)
{
    return *counter(counted);
}

Tensor hvd_tensor_share(Tensor tensor)
{
    if (hvd_defined(tensor))
        ++*counter(tensor);
    return hvd_defined(tensor);
}

void hvd_tensor_drop(Tensor *tensor)
{
    Tensor dropped = hvd_defined(*tensor);
    *tensor = NULL;
    if (!dropped)
        return;
    for (uint32_t count = *counter(dropped); count > 1;)
        if (atomic_compare_exchange_weak(counter(dropped), &count, count - 1))
            return;
    /* Tensor's destructor is inline. So the tensor becomes the gradient of `bin`, for libtorch to destroy. */
    *hvd_torch.gradient(hvd_torch.bin) = dropped;
    hvd_torch.set_autograd_meta(hvd_torch.bin, &(void *){NULL});
}

OptionalTensor hvd_optional(Tensor tensor)
{
    OptionalTensor optional = {0};
    optional.words[hvd_torch.flag_first] = tensor;
    *(bool *)&optional.words[!hvd_torch.flag_first] = tensor;
    return optional;
}

Tensor hvd_optional_value(const OptionalTensor *optional)
{
    bool has_value = *(const bool *)&optional->words[!hvd_torch.flag_first];
    return has_value ? hvd_defined(optional->words[hvd_torch.flag_first]) : NULL;
}

bool hvd_grad_set(bool on)
{
    bool before = hvd_torch.grad_enabled();
    hvd_torch.enable_grad(on);
    return before;
}

void hvd_grad_restore(const bool *on)
{
    hvd_torch.enable_grad(*on);
}

int hvd_tensor_type(Tensor tensor)
{
    return *(uint16_t *)((char *)tensor + hvd_torch.type_at);
}

int64_t hvd_tensor_count(Tensor tensor)
{
    return ((int64_t *)((char *)tensor + hvd_torch.type_at))[-1];
}

int64_t hvd_tensor_size(Tensor tensor, size_t dimension)
{
    Ints sizes = hvd_torch.sizes(tensor);
    return dimension < sizes.count ? sizes.items[dimension] : 0;
}

size_t hvd_tensor_item_bytes(Tensor tensor)
{
    return hvd_type_size(types[hvd_tensor_type(tensor)]);
}

bool hvd_tensor_is_complex(Tensor tensor)
{
    return types[hvd_tensor_type(tensor)] == HVD_C64 || types[hvd_tensor_type(tensor)] == HVD_C128;
}

bool hvd_tensor_is_real(Tensor tensor)
{
    return hvd_type_is_real(hvd_tensor_type(tensor));
}

bool hvd_tensor_is_plain(Tensor tensor)
{
    return hvd_defined(tensor) && *(void **)tensor == *(void **)hvd_torch.number &&
           hvd_tensor_type(tensor) < TORCH_TYPES && hvd_torch.data[hvd_tensor_type(tensor)] &&
           (hvd_torch.device(tensor).type == 0 || hvd_tensor_is_on_gpu(tensor));
}

bool hvd_tensor_is_number(Tensor tensor)
{
    return hvd_tensor_is_plain(tensor) && hvd_tensor_count(tensor) == 1 && hvd_tensor_is_real(tensor);
}

bool hvd_tensor_is_dense(Tensor tensor)
{
    Ints sizes = hvd_torch.sizes(tensor), strides = hvd_torch.strides(tensor);
    for (int64_t covered = 1, count = hvd_tensor_count(tensor); covered < count;) {
        size_t next = 0;
        while (next < sizes.count && (sizes.items[next] == 1 || strides.items[next] != covered))
            next++;
        if (next == sizes.count)
            return false;
        covered *= sizes.items[next];
    }
    return true;
}

bool hvd_tensor_is_laid_out_like(Tensor tensor, Tensor model)
{
    Ints sizes = hvd_torch.sizes(tensor), own = hvd_torch.strides(tensor), wanted = hvd_torch.strides(model);
    bool alike = own.count == wanted.count;
    for (size_t i = 0; alike && i < sizes.count; i++)
        alike = sizes.items[i] == 1 || own.items[i] == wanted.items[i];
    return alike;
}

bool hvd_tensor_shares_memory(Tensor tensor)
{
    return hvd_use_count(*(void **)((char *)tensor + hvd_torch.storage_at)) > 1;
}

HvdArray hvd_tensor_array(Tensor tensor)
{
    int type = hvd_tensor_type(tensor);
    bool on_gpu = hvd_tensor_is_on_gpu(tensor);
    hvd_sharded_gather(tensor, 0);
    if (on_gpu)
        hvd_tensor_use_gpu(tensor);
    return (HvdArray){hvd_torch.data[type](&tensor), hvd_tensor_count(tensor),
                      types[type] | (on_gpu ? HVD_ON_GPU : 0)};
}

uint64_t hvd_tensor_sample(uint64_t digest, Tensor tensor, size_t most_bytes)
{
    if (!hvd_tensor_is_plain(tensor))
        return digest;
    hvd_sharded_gather(tensor, 0);
    OWNED Tensor dense = hvd_tensor_is_on_gpu(tensor)  ? hvd_tensor_converted(tensor, hvd_tensor_type(tensor))
                         : hvd_tensor_is_dense(tensor) ? hvd_tensor_share(tensor)
                                                       : hvd_tensor_copy(tensor);
    HvdArray array = hvd_tensor_array(dense);
    return hvd_digest_sample(digest, array.data, hvd_array_bytes(&array), most_bytes);
}

uint64_t hvd_tensor_digest(uint64_t digest, Tensor tensor)
{
    return hvd_tensor_sample(digest, tensor, 0);
}

Tensor hvd_tensor_empty(Ints sizes, int type)
{
    Tensor tensor;
    hvd_torch.empty(&tensor, sizes, (int8_t)type, false, 0);
    return tensor;
}

/* The copy is dense, and has the original's strides if the original is dense too. */
Tensor hvd_tensor_copy(Tensor tensor)
{
    NO_GRAD;
    Tensor copy;
    hvd_torch.clone(&copy, &tensor, 0);
    return copy;
}

static const Scalar *scalar(Scalar *room, double value)
{
    *(double *)hvd_torch.data[TORCH_DOUBLE](&hvd_torch.number) = value;
    hvd_torch.item(room, &hvd_torch.number);
    return room;
}

#define SCALAR(value) scalar(&(Scalar){0}, value)

void hvd_tensor_fill(Tensor tensor, double value)
{
    hvd_torch.fill_(&tensor, SCALAR(value));
}

Tensor hvd_tensor_filled_like(Tensor model, double value)
{
    Tensor tensor = hvd_tensor_copy(model);
    hvd_tensor_fill(tensor, value);
    return tensor;
}

Tensor hvd_tensor_full(Tensor model, int64_t count, double value, int type)
{
    int64_t optional_type = hvd_torch.flag_first ? type << 8 | 1 : 1 << 8 | type;
    Tensor tensor;
    hvd_torch.new_full(&tensor, &model, (Ints){&count, 1}, SCALAR(value), optional_type, 0, 0, 0);
    return tensor;
}

Tensor hvd_tensor_converted(Tensor tensor, int type)
{
    NO_GRAD;
    Tensor copy = hvd_tensor_empty(hvd_torch.sizes(tensor), type);
    hvd_torch.copy_(&copy, &tensor, false);
    return copy;
}

Tensor hvd_tensor_cast(Tensor tensor, int type)
{
    NO_GRAD;
    Tensor copy;
    hvd_torch.to(&copy, &tensor, hvd_torch.device(tensor), (int8_t)type, false, true, 0);
    return copy;
}

Tensor hvd_tensor_like(Tensor model, Tensor values)
{
    NO_GRAD;
    Tensor copy = hvd_tensor_copy(model);
    hvd_torch.copy_(&copy, &values, false);
    return copy;
}

Tensor hvd_tensor_times(Tensor tensor, double factor)
{
    Tensor product;
    hvd_torch.mul(&product, &tensor, SCALAR(factor));
    return product;
}

void hvd_tensor_scale(Tensor tensor, double factor)
{
    if (factor != 1)
        hvd_torch.mul_(&tensor, SCALAR(factor));
}

void hvd_tensor_add(Tensor tensor, Tensor other, double factor)
{
    hvd_torch.add_(&tensor, &other, SCALAR(factor));
}

double hvd_number(Tensor tensor)
{
    OWNED Tensor wide = hvd_tensor_converted(tensor, TORCH_DOUBLE);
    return *(double *)hvd_tensor_array(wide).data;
}

void hvd_tensor_overwrite(Tensor tensor, Tensor values)
{
    NO_GRAD;
    if (!hvd_tensor_is_dense(tensor)) {
        hvd_torch.copy_(&tensor, &values, false);
        return;
    }
    OWNED Tensor twin = hvd_tensor_like(tensor, values);
    HvdArray array = hvd_tensor_array(twin);
    if (array.count && array.type & HVD_ON_GPU)
        hvd_tensor_copy_on_gpu(tensor, &array);
    else if (array.count)
        memcpy(hvd_tensor_array(tensor).data, array.data, hvd_array_bytes(&array));
}

void hvd_number_overwrite(Tensor tensor, double value)
{
    OWNED Tensor values = hvd_tensor_filled_like(tensor, value);
    hvd_tensor_overwrite(tensor, values);
}

void hvd_tensor_broadcast(Tensor tensor)
{
    if (!hvd_tensor_is_plain(tensor))
        return;
    OWNED Tensor copy = hvd_tensor_converted(tensor, hvd_tensor_type(tensor));
    HvdArray array = hvd_tensor_array(copy);
    hvd_ok(hvd_distribute_broadcast(array.data, (int64_t)hvd_array_bytes(&array)));
    hvd_tensor_overwrite(tensor, copy);
}
