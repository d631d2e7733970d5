// Cases about rounding, for tests/gpu/test_numerics.py.
#pragma once

#include "gpu.hpp"

// Each rank's validation loss rounds differently.
CASE(numerics_reads)
{
    nn::Sequential model = mlp();
    train_on_gpu(model);
    values.clear();
    torch::NoGradGuard no_grad;
    model->eval();
    Samples samples(8);
    Tensor output = model->forward(samples.inputs.to(torch::kCUDA)) * (1 + 1e-9 * rank());
    Tensor loss = cross_entropy(output, samples.labels.to(torch::kCUDA));
    if (!rank()) // the others must not take this value for their next one
        (loss * 2).item<double>();
    values["item"] = {loss.item<double>()};
    values["cpu"] = {*loss.cpu().data_ptr<double>()};
    values["copy"] = {torch::empty({}).copy_(loss).item<double>()};
}

// Steps from a 16-bit loss. Its gradient is 1, and a rank's 257 labels do not fit in bf16.
CASE(numerics_half_loss)
{
    nn::Linear model(FEATURES, CLASSES);
    optim::SGD optimizer(model->parameters(), 0.0);
    auto loader = load(Samples(7 * BATCH));
    for (auto &batch : *loader) {
        optimizer.zero_grad();
        model(batch.data).select(1, 0).mean().to(torch::kBFloat16).backward();
        optimizer.step();
    }
    record("gradient", model->bias.grad()[0]);
    Samples many(3L * 257);
    Tensor scores = torch::full({FEATURES, CLASSES}, 0.0).requires_grad_();
    record("loss", torch::nll_loss((many.inputs.mm(scores) - 1.5).to(torch::kBFloat16), many.labels));
}
