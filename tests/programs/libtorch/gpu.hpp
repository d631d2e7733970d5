// Cases that train on a GPU.
#pragma once

#include "exact.hpp"

inline void train_on_gpu(nn::Sequential model, const Loss &loss_of = cross_entropy)
{
    if (std::getenv("ONE_GPU")) // NCCL takes the ranks for different hosts
        setenv("NCCL_HOSTID", std::to_string(rank()).c_str(), 1);
    model->to(torch::kCUDA);
    optim::SGD optimizer(model->parameters(), optim::SGDOptions(0.05).momentum(0.9));
    auto loader = load();
    for (auto &batch : *loader) {
        optimizer.zero_grad();
        Tensor loss = loss_of(run(model, batch.data.to(torch::kCUDA)), batch.target.to(torch::kCUDA));
        loss.backward();
        nn::utils::clip_grad_norm_(model->parameters(), 0.7);
        optimizer.step();
        record("losses", loss);
    }
    record(*model);
}

CASE(gpu_exact_wide)
{
    train_on_gpu(mlp(200));
}

CASE(gpu_exact_batch_norm_and_a_sum)
{
    train_on_gpu(normed(), [](auto &output, auto &labels) {
        auto options = F::CrossEntropyFuncOptions().reduction(torch::kSum).ignore_index(1);
        return F::cross_entropy(output, labels, options) / output.size(0);
    });
}

// What batch norm calls where there is cuDNN. The mock has none, so one process takes the native kernel.
CASE(gpu_exact_cudnn)
{
    Tensor weight = torch::ones(16).to(torch::kCUDA), bias = weight * 0;
    nn::Functional norm([&](const Tensor &x) {
        return std::getenv("HVDSHIM_RANK")
                   ? std::get<0>(torch::cudnn_batch_norm(x, weight, bias, {}, {}, true, 0.1, 1e-5))
                   : std::get<0>(torch::native_batch_norm(x, weight, bias, {}, {}, true, 0.1, 1e-5));
    });
    train_on_gpu(nn::Sequential(nn::Linear(FEATURES, 16), norm, nn::Tanh(), nn::Linear(16, CLASSES)));
}

CASE(gpu_dropout)
{
    nn::Functional drop([](const Tensor &x) {
        Tensor dropped = torch::dropout(x, 0.5, true);
        record("masks", dropped[0].eq(0));
        return dropped;
    });
    train_on_gpu(nn::Sequential(nn::Linear(FEATURES, 16), drop, nn::Linear(16, CLASSES)));
    record("afterwards", torch::dropout(torch::ones(64).to(torch::kCUDA), 0.5, true));
}
