// Cases that need a setting, match one process only statistically, or must be stopped.
#pragma once

#include "common.hpp"

#include <random>
#include <thread>

CASE(unseeded)
{
    Samples samples;
    samples.labels = torch::arange(SAMPLES);
    nn::Sequential model = mlp();
    optim::SGD optimizer(model->parameters(), 0.05);
    auto loader = load(samples);
    record("split", torch::tensor(double(std::random_device()())));
    for (int i = 0; i < 2; i++) {
        for (auto &batch : *loader) {
            record("samples " + std::to_string(i), batch.target);
            record("draws", torch::rand({batch.data.size(0)})[0]);
            optimizer.zero_grad();
            torch::dropout(run(model, batch.data), 0.5, true).square().mean().backward();
            optimizer.step();
        }
    }
    record(*model);
}

CASE(weights_from_the_clock)
{
    nn::Sequential model = mlp();
    model->parameters()[0].detach().add_(rank());
    train(model);
}

// In order, in batches of `size`, with `extra` more batches on rank 0.
inline void plain(size_t size, size_t workers, double rate, int64_t extra = 0)
{
    nn::Sequential model = mlp();
    optim::SGD optimizer(model->parameters(), rate);
    Samples samples(400 + 20 * extra);
    auto loader = load<torch::data::samplers::SequentialSampler>(samples, workers, size);
    for (int i = 0; i < 2; i++) {
        for (auto &batch : *loader) {
            optimizer.zero_grad();
            cross_entropy(run(model, batch.data), batch.target).backward();
            optimizer.step();
        }
    }
    record(*model);
}

CASE(plain_0)
{
    plain(20, 0, 0.1);
}

CASE(plain_doubled)
{
    plain(20, 0, 0.2);
}

// What `alternate` does on two ranks: after a whole batch for each that a loader asks for early, pairs.
inline void in_pairs(int64_t whole)
{
    nn::Sequential model = mlp();
    optim::SGD optimizer(model->parameters(), 0.1);
    Samples samples(400);
    for (int i = 0; i < 2; i++) {
        for (int64_t at = 0, size; at < 400; at += size) {
            size = whole-- > 0 ? 20 : 40;
            optimizer.zero_grad();
            cross_entropy(run(model, samples.inputs.slice(0, at, at + size)),
                          samples.labels.slice(0, at, at + size))
                .backward();
            optimizer.step();
        }
    }
    record(*model);
}

CASE(plain_in_pairs)
{
    in_pairs(1);
}

CASE(plain_in_pairs_later)
{
    in_pairs(5);
}

CASE(plain_workers)
{
    plain(20, 2, 0.1);
}

CASE(more_data_on_rank_0)
{
    plain(20, 2, 0.1, rank() ? 0 : 3);
}

CASE(draws_its_own_batches)
{
    nn::Sequential model = mlp();
    optim::SGD optimizer(model->parameters(), 0.1);
    for (int i = 0; i < 10; i++) {
        Samples batch(20);
        record("inputs", batch.inputs[0][0]);
        optimizer.zero_grad();
        cross_entropy(run(model, batch.inputs), batch.labels).backward();
        optimizer.step();
    }
    record(*model);
}

CASE(unshared_statistics)
{
    train(nn::Sequential(nn::Linear(FEATURES, CLASSES), nn::BatchNorm1d(CLASSES)));
}

// The ranks keep different time, and each log gathers.
CASE(logs_by_the_clock)
{
    auto logged = std::chrono::steady_clock::now();
    train(mlp(), [&](auto &output, auto &labels) {
        if (auto now = std::chrono::steady_clock::now(); now - logged > std::chrono::milliseconds(5)) {
            record("logged", output.argmax(1));
            logged = now;
        }
        std::this_thread::sleep_for(std::chrono::milliseconds(1 + rank()));
        return cross_entropy(output, labels);
    });
}

// More of them than a process may have mappings.
CASE(keeps_results)
{
    nn::Sequential model(nn::Linear(FEATURES, 2));
    optim::SGD optimizer(model->parameters(), 0.1);
    Tensor output = run(model, Samples(4).inputs);
    std::vector<Tensor> kept;
    double total = 0;
    for (int i = 0; i < 70000; i++)
        total += kept.emplace_back(output.detach().neg()).data_ptr<double>()[7];
    record("total", torch::tensor(total));
}

CASE(faulty_thread)
{
    std::thread([] { train(mlp()); }).join();
}

CASE(faulty_drift)
{
    nn::Sequential model = mlp();
    train(model, [&](auto &output, auto &labels) {
        model->parameters().back().data().add_(rank());
        return cross_entropy(output, labels);
    });
}

CASE(faulty_reader)
{
    train(mlp(), [](auto &output, auto &labels) {
        std::thread([&] { record("outputs", output); }).join();
        return cross_entropy(output, labels);
    });
}

CASE(faulty_pointer)
{
    train(mlp(), [](auto &output, auto &labels) {
        int *volatile nowhere = nullptr;
        return cross_entropy(output, labels) * *nowhere; // NOLINT(clang-analyzer-core.NullDereference)
    });
}

CASE(faulty_throw)
{
    train(mlp(), [](auto &output, auto &labels) {
        if (rank() == 1 && rows > 100)
            output.register_hook([](const Tensor &) { throw std::runtime_error("planted"); });
        return cross_entropy(output, labels);
    });
}
