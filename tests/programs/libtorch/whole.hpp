// Cases that look across the batch, or at its memory. They must end where one process does.
#pragma once

#include "loaders.hpp"

#include <torch/jit.h>

#include <fstream>
#include <numeric>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

inline Tensor each_loss(const Tensor &output, const Tensor &labels)
{
    return F::cross_entropy(output, labels, F::CrossEntropyFuncOptions().reduction(torch::kNone));
}

CASE(exact_sum_by_hand)
{
    train(mlp(),
          [](auto &output, auto &labels) { return (output.square().sum() + summed(output, labels)) * 0.01; });
}

CASE(exact_size_as_a_factor)
{
    nn::Sequential model = mlp();
    train(model, [&](auto &output, auto &labels) {
        auto size = double(output.size(0));
        return summed(output, labels) * (1 / size) + output.abs().mean() * size * 0.01 +
               model->parameters()[0].square().sum() / size;
    });
}

CASE(exact_masked_mean_and_its_root)
{
    train(mlp(), [](auto &output, auto &labels) {
        Tensor mask = labels > 0, losses = each_loss(output, labels);
        return (losses * mask).sum() / mask.sum() + losses.masked_select(~mask).sum().add(1).sqrt();
    });
}

CASE(exact_in_batch_negatives)
{
    train(mlp(), [](auto &output, auto &) {
        return cross_entropy(output.mm(output.roll(1, 1).t()), torch::arange(output.size(0)));
    });
}

CASE(exact_batch_statistics_a_buffer_and_a_hook)
{
    nn::Module holder;
    Tensor peak = holder.register_buffer("peak", torch::zeros(16));
    nn::Functional standardise([&](const Tensor &x) {
        peak.copy_(torch::maximum(peak, x.detach().amax(0)));
        x.register_hook([](const Tensor &gradient) { return gradient / (gradient.norm() + 1); });
        return (x - x.mean(0)) / x.std(0);
    });
    nn::Sequential model(nn::Linear(FEATURES, 16), standardise, nn::Linear(16, CLASSES));
    model->parameters()[0].register_hook([](const Tensor &gradient) { return gradient.clamp(-0.01, 0.01); });
    train(model);
    record("peak", peak);
}

CASE(exact_backward_for_each_sample)
{
    nn::Sequential model = mlp();
    optim::SGD optimizer(model->parameters(), 0.01);
    auto loader = load(Samples(50));
    for (auto &batch : *loader) {
        Tensor losses = each_loss(run(model, batch.data), batch.target);
        for (int64_t i = 0; i < losses.size(0); i++) {
            losses[i].backward({}, true);
            record("norms", torch::tensor(nn::utils::clip_grad_norm_(model->parameters(), 1)));
        }
        optimizer.step();
        optimizer.zero_grad();
    }
    record(*model);
}

CASE(exact_counters)
{
    double seen = 0, correct = 0, total = 0;
    train(mlp(), [&](auto &output, auto &labels) {
        Tensor loss = cross_entropy(output, labels);
        seen += double(output.size(0));
        correct += output.argmax(1).eq(labels).sum().template item<double>();
        total += loss.item<double>() * double(labels.size(0));
        return loss;
    });
    record("counters", torch::tensor({seen, correct, total}));
}

CASE(exact_reading_memory)
{
    constexpr int64_t WIDE = 4096; // a stream hands this much straight to the kernel
    nn::Sequential model(nn::Linear(FEATURES, WIDE));
    int way = 0;
    train(model, [&](const Tensor &output, auto &labels) {
        std::vector<double> copy(output.numel());
        const auto *untyped = static_cast<const double *>(output.data_ptr());
        if (++way % 4 == 0) {
            std::copy_n(output.data_ptr<double>(), copy.size(), copy.begin());
        } else if (way % 4 == 1) {
            std::copy_n(untyped, copy.size(), copy.begin());
        } else if (way % 4 == 2) {
            at::parallel_for(0, output.numel(), 1, [&](int64_t from, int64_t to) {
                const double *source = way % 8 == 2 ? untyped : output.data_ptr<double>();
                std::copy(source + from, source + to, copy.begin() + from);
            });
        } else {
            auto bytes = std::streamsize(output.nbytes());
            std::ofstream("output.bin").write(static_cast<const char *>(output.data_ptr()), bytes);
            TORCH_CHECK(std::ifstream("output.bin").read(reinterpret_cast<char *>(copy.data()), bytes));
        }
        record("sums", torch::tensor(std::accumulate(copy.begin(), copy.end(), 0.0)));
        return cross_entropy(output, labels);
    });
}

CASE(handing_memory_to_the_kernel)
{
    constexpr int64_t WIDE = 64; // a stream hands this much straight to the kernel
    nn::Sequential model(nn::Linear(FEATURES, WIDE));
    int way = 0, ends[2];
    FILE *file = tmpfile();
    TORCH_CHECK(file && !setvbuf(file, nullptr, _IONBF, 0) && !socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    train(model, [&](const Tensor &output, auto &labels) {
        Tensor copy = output.detach().neg();
        const auto bytes = ssize_t(output.nbytes());
        iovec from = {output.data_ptr(), size_t(bytes)}, to = {copy.data_ptr(), size_t(bytes)};
        msghdr sent = {}, received = {};
        sent.msg_iov = &from, received.msg_iov = &to, sent.msg_iovlen = received.msg_iovlen = 1;
        if (++way % 5 == 0) {
            TORCH_CHECK(pwritev(fileno(file), &from, 1, 0) == bytes);
            TORCH_CHECK(pread(fileno(file), to.iov_base, bytes, 0) == bytes);
        } else if (way % 5 == 1) {
            TORCH_CHECK(sendmsg(ends[0], &sent, 0) == bytes &&
                        recvmsg(ends[1], &received, MSG_WAITALL) == bytes);
        } else if (way % 5 == 2) {
            TORCH_CHECK(sendto(ends[0], from.iov_base, bytes, 0, nullptr, 0) == bytes);
            TORCH_CHECK(readv(ends[1], &to, 1) == bytes);
        } else if (way % 5 == 3) {
            TORCH_CHECK(syscall(SYS_write, ends[0], from.iov_base, bytes) == bytes);
            TORCH_CHECK(recv(ends[1], to.iov_base, bytes, MSG_WAITALL) == bytes);
        } else {
            TORCH_CHECK(!fseek(file, 0, SEEK_SET) && fwrite_unlocked(from.iov_base, bytes, 1, file));
            TORCH_CHECK(!fseek(file, 0, SEEK_SET) && fread(to.iov_base, bytes, 1, file));
        }
        record("sums", copy.sum());
        return cross_entropy(output, labels);
    });
}

CASE(exact_constant_size_and_skipped_batches)
{
    nn::Sequential model = mlp();
    optim::SGD optimizer(model->parameters(), 0.05);
    auto loader = load();
    for (auto &batch : *loader) {
        if (batch.data.size(0) != BATCH)
            continue;
        optimizer.zero_grad();
        cross_entropy(run(model, batch.data - batch.data.max()).view({BATCH, CLASSES}), batch.target)
            .backward();
        optimizer.step();
    }
    record(*model);
}

CASE(exact_dropout_and_mixup_without_a_loader)
{
    nn::Sequential model(nn::Linear(FEATURES, 16), nn::Dropout(0.3), nn::ReLU(), nn::Linear(16, CLASSES));
    optim::Adam optimizer(model->parameters(), 0.01);
    Samples all;
    for (int64_t at = 0; at < SAMPLES; at += BATCH) {
        Tensor x = all.inputs.slice(0, at, at + BATCH), labels = all.labels.slice(0, at, at + BATCH);
        Tensor output = run(model, 0.8 * x + 0.2 * x.index_select(0, torch::randperm(x.size(0))));
        optimizer.zero_grad();
        cross_entropy(output + 0.1 * torch::randn_like(output), labels).backward();
        optimizer.step();
    }
    record("afterwards", torch::rand(4));
    record(*model);
}

CASE(exact_weights_made_anew)
{
    auto loader = load();
    Tensor weights = torch::zeros({FEATURES, CLASSES}, torch::requires_grad());
    for (auto &batch : *loader) {
        for (int i = 0; i < 2; i++) {
            Counting counting;
            Tensor output = torch::addmm(torch::zeros(CLASSES), batch.data, weights);
            cross_entropy(output, batch.target).backward();
            weights = (weights - weights.grad() + output.mean() * 0.01).detach().requires_grad_();
        }
    }
    record("weights", weights);
}

CASE(exact_second_derivatives_through_batch_norm)
{
    nn::Sequential model = normed();
    train(model, [&](auto &output, auto &labels) {
        Tensor loss = cross_entropy(output, labels);
        Tensor slope = torch::autograd::grad({loss}, {model->parameters()[0]}, {}, true, true)[0];
        loss.backward({}, true, true);
        return loss + slope.square().sum() + model->parameters().back().grad().square().sum();
    });
    model->zero_grad();
}

CASE(exact_sparse_gradients)
{
    nn::Embedding table(nn::EmbeddingOptions(CLASSES, FEATURES).sparse(true));
    nn::Sequential model = mlp();
    optim::Adagrad optimizer(table->parameters(), 0.1);
    auto loader = load();
    for (auto &batch : *loader) {
        optimizer.zero_grad();
        cross_entropy(run(model, batch.data + table(batch.target)), batch.target).backward();
        TORCH_CHECK(table->weight.grad().is_sparse());
        optimizer.step();
    }
    record(*table);
}

inline void train_briefly(nn::Sequential model)
{
    optim::SGD optimizer(model->parameters(), 0.05);
    auto loader = load(Samples(2 * BATCH + 7));
    epoch(model, optimizer, loader);
    record(*model);
}

CASE(exact_image_layers)
{
    nn::Functional mix([](const Tensor &x) {
        Tensor joined = torch::cat({x.sigmoid(), x.slice(1, 0, 2).tanh() * x.select(1, 3).unsqueeze(1)}, 1);
        return joined.contiguous(torch::MemoryFormat::ChannelsLast);
    });
    auto nearest = nn::UpsampleOptions().size(std::vector<int64_t>{8, 8}), bilinear = nearest;
    for (const auto &larger : {nearest, bilinear.mode(torch::kBilinear).align_corners(false)}) {
        train_briefly(nn::Sequential(
            nn::Unflatten(1, std::vector<int64_t>{1, 3, 4}), nn::ConvTranspose2d(1, 4, 3),
            nn::GroupNorm(2, 4), nn::ELU(), nn::Upsample(larger), mix, nn::ReflectionPad2d(1),
            nn::MaxPool2d(2), nn::ReplicationPad2d(1), nn::Conv2d(nn::Conv2dOptions(6, 6, 2).groups(2)),
            nn::BatchNorm2d(6), nn::LeakyReLU(nn::LeakyReLUOptions().inplace(true)), nn::Dropout2d(0.2),
            nn::AvgPool2d(2), nn::AdaptiveAvgPool2d(2), nn::Softplus(), nn::Flatten(),
            nn::Linear(24, CLASSES)));
    }
}

CASE(exact_sequence_layers)
{
    nn::TransformerEncoderLayer encoder(nn::TransformerEncoderLayerOptions(8, 2).dim_feedforward(16));
    nn::GRU gru(8, 8);
    nn::LSTM lstm(8, 8);
    nn::Functional read([&](const Tensor &x) {
        Tensor steps = encoder(x.transpose(0, 1));
        return std::get<0>(lstm(std::get<0>(gru(steps)))).transpose(0, 1).mean(1) + x.softmax(1).sum(-2);
    });
    nn::Sequential model(nn::Unflatten(1, std::vector<int64_t>{3, 4}), nn::Linear(4, 8), nn::GELU(),
                         nn::LayerNorm(std::vector<int64_t>{8}), read, nn::SiLU(), nn::Linear(8, CLASSES));
    for (const auto &[name, part] : std::map<std::string, std::shared_ptr<nn::Module>>{
             {"encoder", encoder.ptr()}, {"gru", gru.ptr()}, {"lstm", lstm.ptr()}})
        model->register_module(name, part);
    train_briefly(model);
}

CASE(exact_torchscript)
{
    auto unit = torch::jit::compile("def mix(x):\n  return torch.tanh(x * x + 1) * x - x.mean(0)\n");
    nn::Functional mix([&](const Tensor &x) { return unit->run_method("mix", x).toTensor(); });
    train(nn::Sequential(nn::Linear(FEATURES, 16), mix, nn::Linear(16, CLASSES)));
}

// Rank 0's data is what one process has. The others' stands for a loader whose threads race for a generator.
CASE(exact_other_data_on_other_ranks)
{
    nn::Sequential model = normed();
    optim::SGD optimizer(model->parameters(), 0.05);
    Samples samples;
    samples.inputs += rank();
    samples.labels = (samples.labels + rank()) % CLASSES;
    auto loader = load(samples, 2);
    epoch(model, optimizer, loader);
    record(*model);
}
