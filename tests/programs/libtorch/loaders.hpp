// Cases that must end where one process does, however they take their batches.
#pragma once

#include "exact.hpp"

inline Tensor summed(const Tensor &output, const Tensor &labels)
{
    return F::cross_entropy(output, labels, F::CrossEntropyFuncOptions().reduction(torch::kSum));
}

CASE(exact_dropping_the_last_batch)
{
    for (size_t workers : {0, 2}) {
        nn::Sequential model = mlp();
        optim::SGD optimizer(model->parameters(), 0.05);
        auto loader = torch::data::make_data_loader(
            Samples().map(torch::data::transforms::Stack<>()),
            torch::data::DataLoaderOptions(BATCH).workers(workers).drop_last(true));
        for (int i = 0; i < 3; i++)
            epoch(model, optimizer, loader);
        TORCH_CHECK(loader->options().drop_last);
        record(*model);
    }
}

CASE(exact_two_loaders_in_one_step)
{
    nn::Sequential model = normed();
    optim::SGD optimizer(model->parameters(), 0.002);
    auto first = load(), second = load(Samples(2 * SAMPLES));
    for (int i = 0; i < 2; i++) {
        auto other = second->begin();
        for (auto &batch : *first) {
            auto more = *other;
            ++other;
            optimizer.zero_grad();
            (summed(run(model, batch.data), batch.target) + summed(run(model, more.data), more.target))
                .backward();
            optimizer.step();
        }
    }
    record(*model);
}

CASE(exact_validating_logging_and_leaving_in_mid_step)
{
    nn::Sequential model = normed();
    optim::SGD optimizer(model->parameters(), 0.05);
    auto validation = load(Samples(60), 0, 12);
    Samples all(2 * SAMPLES);
    for (int fold = 0; fold < 2; fold++) {
        auto loader = load(all);
        int count = 0;
        for (auto &batch : *loader) {
            if (++count % 7 == 0) {
                model->eval();
                for (auto &held : *validation)
                    record("validation", summed(model->forward(held.data), held.target));
                model->train();
            }
            if (count == 40) {
                record("split", torch::randperm(100));
                break;
            }
            optimizer.zero_grad();
            Tensor loss = summed(run(model, batch.data), batch.target);
            if (count % 5 == 0)
                record("logged", loss / batch.data.size(0));
            (loss / 32).backward();
            optimizer.step();
        }
    }
    record(*model);
}

CASE(exact_workers_accumulating_two_sums_with_noise_between_epochs)
{
    nn::Sequential model = mlp();
    optim::SGD optimizer(model->parameters(), 0.05);
    auto loader = load(Samples(SAMPLES - 10), 2);
    for (int i = 0; i < 3; i++) {
        int count = 0;
        for (auto &batch : *loader) {
            Tensor first = summed(run(model, batch.data), batch.target),
                   second = summed(run(model, -batch.data), batch.target);
            (first / batch.data.size(0)).backward();
            (second / batch.data.size(0)).backward();
            if (++count % 5 == 0) {
                optimizer.step();
                optimizer.zero_grad();
            }
        }
        model->parameters()[1].data().add_(torch::randn(16), 0.01);
    }
    record(*model);
}
