// Cases that need a setting, match one process only statistically, or must be stopped.
#pragma once

#include "common.hpp"

#include <random>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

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
        std::stringstream state; // all ranks load the same, which must change nothing
        torch::save(optimizer, state);
        torch::load(optimizer, state);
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

// With `alternate` on two ranks, the first batch is whole, and then rank 0 has the odd ones and rank 1 the
// even ones. One process takes the mean over such a pair itself.
CASE(plain_sparse)
{
    Tensor everywhere = torch::randn({40, 3}, torch::requires_grad()),
           on_rank_1 = everywhere.detach().clone(), half_dense = everywhere.detach().clone();
    std::vector<Tensor> tables = {everywhere, on_rank_1.requires_grad_(), half_dense.requires_grad_()};
    optim::SGD optimizer(tables, 0.1);
    auto loss_of = [&](const Tensor &rows) {
        int64_t batch = rows[0].item<int64_t>() / 4;
        Tensor found = torch::embedding(everywhere, rows.slice(0, batch % 3) % 7, -1, false, true).sum(0) +
                       torch::embedding(half_dense, rows, -1, false, batch % 2);
        if (batch % 2 == 0)
            found = found * torch::embedding(on_rank_1, rows, -1, false, true);
        return found.sin().mean();
    };
    Samples samples(36);
    samples.labels = torch::arange(36);
    auto loader = load<torch::data::samplers::SequentialSampler>(samples, 0, 4);
    bool is_alone = !std::getenv("HVDSHIM_RANK");
    int step = 0;
    for (auto &batch : *loader) {
        int64_t first = batch.target[0].item<int64_t>();
        if (is_alone && first && first % 8 == 0)
            continue;
        Tensor loss = loss_of(batch.target);
        if (is_alone && first)
            loss = (loss + loss_of(batch.target + 4)) / 2;
        std::vector<Tensor> gradients;
        if (step == 3) {
            gradients = torch::autograd::grad({loss}, tables, {}, false, false, true);
        } else {
            loss.backward();
            gradients = {everywhere.grad(), on_rank_1.grad(), half_dense.grad()};
        }
        for (const Tensor &gradient : gradients) {
            record("is sparse", torch::tensor(gradient.is_sparse()));
            record("gradients", gradient.to_dense());
        }
        optimizer.step();
        if (step++ % 2 == 0) // the other gradients accumulate
            optimizer.zero_grad();
    }
    record("weights", torch::cat(tables));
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

// The main thread's steps are divided until the other's begin. Its last result is then half on each rank.
CASE(threads_in_turn)
{
    nn::Sequential model = mlp();
    train(model);
    Tensor output = model->forward(Samples(BATCH).inputs);
    std::thread([] { train(mlp()); }).join();
    output.square().mean().backward();
    record("gradient", model->parameters()[0].grad());
    train(model);
}

// They draw nothing, so one process always gives the same.
CASE(threads_at_once)
{
    nn::Sequential first = mlp(), second = mlp();
    Samples samples(BATCH);
    std::atomic<int> steps = 0;
    auto fit = [&](nn::Sequential &model, bool is_main) {
        optim::SGD optimizer(model->parameters(), 0.05);
        for (int step = 0; step < 200; step++, steps += is_main) {
            optimizer.zero_grad();
            cross_entropy(model->forward(samples.inputs), samples.labels).backward();
            optimizer.step();
        }
    };
    std::thread other([&] {
        while (steps < 5 + 3 * rank())
            std::this_thread::yield();
        fit(second, false);
    });
    fit(first, true);
    other.join();
    record(*first);
    record(*second);
}

CASE(threads_in_a_child)
{
    torch::set_num_threads(1); // OpenMP's threads do not survive a fork
    if (fork() == 0) {
        nn::Sequential model = mlp();
        train(model);
        torch::save(model, "child.pt");
        _exit(0);
    }
    wait(nullptr);
    nn::Sequential model = mlp();
    torch::load(model, "child.pt");
    train(model);
}

CASE(faulty_drift)
{
    nn::Sequential model = mlp();
    train(model, [&](auto &output, auto &labels) {
        model->parameters().back().data().add_(rank());
        return cross_entropy(output, labels);
    });
}

// Rank 0's numbers are those of one process.
CASE(numbers_that_differ)
{
    train(mlp(), [](auto &output, auto &labels) {
        Tensor weights = torch::arange(1.0, CLASSES + 1.0) + rank();
        return F::cross_entropy(output + weights, (labels + rank()) % CLASSES,
                                F::CrossEntropyFuncOptions().weight(weights)) *
               (1 + rank());
    });
}

CASE(faulty_integer)
{
    train(mlp(), [](auto &output, auto &labels) { return cross_entropy(output.clamp_min(-rank()), labels); });
}

CASE(faulty_weight)
{
    Tensor weight = torch::randn({CLASSES, CLASSES}, torch::requires_grad());
    train(mlp(), [&](auto &output, auto &labels) {
        return cross_entropy(output.mm(weight * (1 + rank())), labels);
    });
}

// Rank 0 loads the state that one epoch has left. Rank 1 loads that of two epochs, or none.
inline void resume(bool only_on_rank_0)
{
    nn::Sequential model = mlp();
    optim::SGD optimizer(model->parameters(), optim::SGDOptions(0.05).momentum(0.9));
    auto loader = load();
    std::stringstream saved[2];
    for (auto &state : saved) {
        epoch(model, optimizer, loader);
        torch::save(optimizer, state);
    }
    if (!only_on_rank_0 || rank() == 0)
        torch::load(optimizer, saved[rank()]);
    epoch(model, optimizer, loader);
}

CASE(faulty_state)
{
    resume(false);
}

CASE(faulty_lone_state)
{
    resume(true);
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
