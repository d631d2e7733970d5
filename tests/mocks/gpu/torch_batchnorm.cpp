// The kernels behind SyncBatchNorm, which PyTorch has only for CUDA. They make the demands of
// Normalization.cu on types and layouts, and give NaN where its arithmetic does. Where a real kernel would
// read wrong memory, these throw.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <cuda.h>
#include <torch/library.h>

#include <limits>

using at::Tensor;
using Maybe = const c10::optional<Tensor> &;

extern "C" CUstream mock_torch_stream();

namespace
{
Tensor given(Maybe tensor)
{
    return tensor.value_or(Tensor());
}

c10::ScalarType wide_type(const Tensor &tensor)
{
    return tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

void expect(const Tensor &tensor, c10::ScalarType type, const char *name)
{
    TORCH_CHECK(!tensor.defined() || (tensor.is_cuda() && tensor.scalar_type() == type), "Expected ", name,
                " to have type ", type, " on the GPU but got ", tensor.toString());
}

// Parameters have the input's type, or else that of the statistics.
c10::ScalarType parameter_type(const Tensor &input, const Tensor &first)
{
    return !first.defined() || first.scalar_type() == input.scalar_type() ? input.scalar_type()
                                                                          : wide_type(input);
}

bool has_channels_last(const Tensor &tensor)
{
    return tensor.is_contiguous(c10::MemoryFormat::ChannelsLast) ||
           tensor.is_contiguous(c10::MemoryFormat::ChannelsLast3d) ||
           (tensor.is_contiguous() && tensor.stride(1) == 1);
}

// A kernel's view of its operand, as doubles. Unlike Tensor::cpu, it does not count as a read by the host.
Tensor load(const Tensor &tensor)
{
    TORCH_CHECK(tensor.numel(), "a batch norm kernel cannot be launched on an empty tensor");
    Tensor copy = at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
    cuMemcpyAsync(CUdeviceptr(copy.data_ptr()), CUdeviceptr(tensor.data_ptr()), copy.storage().nbytes(),
                  mock_torch_stream());
    return copy.to(at::kDouble);
}

Tensor load_channels(const Tensor &values, const Tensor &input)
{
    std::vector<int64_t> shape(input.dim(), 1);
    shape[1] = input.size(1);
    return load(values).view(shape);
}

Tensor sum_by_channel(const Tensor &values)
{
    return values.transpose(0, 1).flatten(1).sum(1);
}

Tensor store(const Tensor &values, const Tensor &input, c10::ScalarType type)
{
    return input.new_empty(values.sizes(), type).copy_(values);
}

Tensor store_like(const Tensor &values, const Tensor &input)
{
    return at::empty_like(input).copy_(values);
}

std::tuple<Tensor, Tensor> stats(const Tensor &input, double eps)
{
    Tensor values = load(input).transpose(0, 1).flatten(1), padded = values.var(1, false).add(eps);
    Tensor invstd = padded.rsqrt().masked_fill(padded.eq(0), 0);
    return {store(values.mean(1), input, wide_type(input)), store(invstd, input, wide_type(input))};
}

std::tuple<Tensor, Tensor> gather_stats(const Tensor &input, const Tensor &means, const Tensor &invstds,
                                        Maybe running_mean, Maybe running_var, double momentum, double eps,
                                        const Tensor &counts)
{
    Tensor typed = given(running_mean).defined() ? *running_mean : input;
    TORCH_CHECK(means.dim() == 2 && invstds.sizes() == means.sizes() && counts.dim() == 1 &&
                counts.numel() >= means.size(0));
    expect(means, wide_type(typed), "mean");
    expect(invstds, wide_type(typed), "invstd");
    expect(given(running_var), typed.scalar_type(), "running_var");
    expect(counts, typed.scalar_type(), "counts");

    Tensor rows = load(means), weights = load(counts).slice(0, 0, means.size(0)).unsqueeze(1);
    Tensor total = weights.sum(), mean = rows.mul(weights).sum(0).div(total);
    TORCH_CHECK(total.item().toDouble() <= INT32_MAX || input.numel() >= INT32_MAX,
                "the total count overflows the index type, which the input's size chooses");
    // The kernel merges one row after another, and so divides by the first count.
    if (weights[0].item().toDouble() == 0)
        mean.fill_(std::numeric_limits<double>::quiet_NaN());
    Tensor squares = load(invstds).pow(-2).sub(eps).add(rows.sub(mean).square()).mul(weights).sum(0);
    // The schema does not say that these change, so their versions stay.
    for (auto [running, value] :
         {std::pair(given(running_mean), mean), {given(running_var), squares.div(total.sub(1))}})
        if (running.defined())
            running.variable_data().copy_(load(running).lerp(value, momentum));
    return {store(mean, means, wide_type(means)),
            store(squares.div(total).add(eps).rsqrt(), means, wide_type(means))};
}

void expect_statistics(const Tensor &input, std::initializer_list<Tensor> statistics)
{
    for (const Tensor &each : statistics) {
        expect(each, wide_type(input), "a statistic");
        TORCH_CHECK(each.dim() == 1 && each.numel() == input.size(1));
    }
}

Tensor elemt(const Tensor &input, Maybe weight, Maybe bias, const Tensor &mean, const Tensor &invstd, double)
{
    c10::ScalarType type = parameter_type(input, given(given(weight).defined() ? weight : bias));
    expect(given(weight), type, "weight");
    expect(given(bias), type, "bias");
    expect_statistics(input, {mean, invstd});
    Tensor result = load(input).sub(load_channels(mean, input)).mul(load_channels(invstd, input));
    if (given(weight).defined())
        result.mul_(load_channels(*weight, input));
    if (given(bias).defined())
        result.add_(load_channels(*bias, input));
    return store_like(result, input);
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward_reduce(const Tensor &gradient, const Tensor &input,
                                                           const Tensor &mean, const Tensor &invstd,
                                                           Maybe weight, bool for_input, bool for_weight,
                                                           bool for_bias)
{
    c10::ScalarType type = parameter_type(input, given(weight));
    expect(gradient, input.scalar_type(), "grad_output");
    expect(given(weight), type, "weight");
    expect_statistics(input, {mean, invstd});
    TORCH_CHECK(given(weight).defined() || !(for_weight || for_bias),
                "both gradients take the weight's type");
    Tensor sum = sum_by_channel(load(gradient));
    Tensor product = sum_by_channel(load(input).sub(load_channels(mean, input)).mul(load(gradient)));
    return {for_input ? store(sum, input, wide_type(input)) : Tensor(),
            for_input ? store(product, input, wide_type(input)) : Tensor(),
            for_weight ? store(product.mul(load(invstd)), input, type) : Tensor(),
            for_bias ? store(sum, input, type) : Tensor()};
}

Tensor backward_elemt(const Tensor &gradient, const Tensor &input, const Tensor &mean, const Tensor &invstd,
                      Maybe weight, const Tensor &sum, const Tensor &product, const Tensor &counts)
{
    bool by_pointers = has_channels_last(gradient) && has_channels_last(input);
    expect(gradient, input.scalar_type(), "grad_output");
    expect(given(weight), by_pointers ? parameter_type(input, given(weight)) : wide_type(input), "weight");
    expect_statistics(input, {mean, invstd, sum, product});
    expect(counts, at::kInt, "count");
    TORCH_CHECK(counts.is_contiguous(), "the kernel ignores the strides of count");
    for (const Tensor &each : {mean, invstd, given(weight), sum, product})
        TORCH_CHECK(!by_pointers || !each.defined() || each.is_contiguous(), "the kernel ignores strides");

    Tensor inverse = load_channels(invstd, input), centred = load(input).sub(load_channels(mean, input));
    Tensor indirect = centred.mul(inverse.square()).mul(load_channels(product, input));
    Tensor result =
        load(gradient).sub(indirect.add(load_channels(sum, input)).div(load(counts).sum())).mul(inverse);
    if (given(weight).defined())
        result.mul_(load_channels(*weight, input));
    return by_pointers ? store_like(result, input) : store(result, input, input.scalar_type());
}
} // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, library)
{
    library.impl("batch_norm_stats", ::stats);
    library.impl("batch_norm_gather_stats_with_counts", ::gather_stats);
    library.impl("batch_norm_elemt", ::elemt);
    library.impl("batch_norm_backward_reduce", ::backward_reduce);
    library.impl("batch_norm_backward_elemt", ::backward_elemt);
}
