// Cases that must end on N ranks where they do in one process.
#pragma once

#include "common.hpp"

#include <filesystem>

CASE(exact_checkpoints_and_validation)
{
    nn::Sequential model = mlp(200);
    optim::Adam optimizer(model->parameters(), 0.01);
    optim::StepLR schedule(optimizer, 1, 0.5);
    auto loader = load();
    auto validation = load<torch::data::samplers::SequentialSampler>(Samples(90));
    for (int i = 0; i < 3; i++) {
        model->train();
        epoch(model, optimizer, loader);
        schedule.step();
        model->eval();
        for (auto &batch : *validation)
            record("correct", model->forward(batch.data).argmax(1).eq(batch.target).sum());
        for (auto &batch : *loader)
            record("correct in training", model->forward(batch.data).argmax(1).eq(batch.target).sum());
        torch::save(model, "model.tmp");
        std::filesystem::rename("model.tmp", "model.pt");
        torch::save(optimizer, "optimizer.pt");
    }
    nn::Sequential resumed = mlp(200);
    optim::Adam again(resumed->parameters(), 0.01);
    torch::load(resumed, "model.pt");
    torch::load(again, "optimizer.pt");
    epoch(resumed, again, loader);
    record(*resumed);
}

template <class Optimizer, class Options> void train_with(const Options &options)
{
    nn::Sequential model = mlp();
    std::vector<Tensor> all = model->parameters();
    std::vector<optim::OptimizerParamGroup> groups;
    groups.emplace_back(std::vector<Tensor>(all.begin() + 2, all.end()));
    groups.emplace_back(std::vector<Tensor>{all[0], all[1]}, std::make_unique<Options>(options.lr() / 2));
    Optimizer optimizer(groups, options);
    auto loader = load();
    for (int i = 0; i < 2; i++)
        epoch(model, optimizer, loader);
    record(*model);
}

CASE(exact_optimizers)
{
    train_with<optim::AdamW>(optim::AdamWOptions(0.01).amsgrad(true));
    train_with<optim::RMSprop>(optim::RMSpropOptions(0.002).momentum(0.5));
    train_with<optim::Adagrad>(optim::AdagradOptions(0.05));
}

CASE(exact_lbfgs)
{
    nn::Sequential model(nn::Linear(FEATURES, CLASSES));
    optim::LBFGS optimizer(model->parameters(),
                           optim::LBFGSOptions(0.5).max_iter(2).line_search_fn("strong_wolfe"));
    auto loader = load(Samples(SAMPLES - 10));
    for (auto &batch : *loader) {
        optimizer.step([&] {
            optimizer.zero_grad();
            Tensor loss =
                cross_entropy(run(model, batch.data), batch.target) + model->parameters()[0].square().mean();
            loss.backward();
            return loss;
        });
    }
    record(*model);
}

inline nn::Sequential normed()
{
    return nn::Sequential(nn::Unflatten(1, std::vector<int64_t>{1, 3, 4}), nn::Conv2d(1, 5, 2),
                          nn::BatchNorm2d(5), nn::Tanh(), nn::InstanceNorm2d(5), nn::Flatten(),
                          nn::Linear(30, 8), nn::BatchNorm1d(nn::BatchNormOptions(8).affine(false)),
                          nn::Linear(8, CLASSES));
}

CASE(exact_batch_norm)
{
    train(normed());
}

CASE(exact_workers_with_batch_norm_and_a_sum)
{
    train(
        normed(),
        [](auto &output, auto &labels) {
            return F::cross_entropy(output, labels, F::CrossEntropyFuncOptions().reduction(torch::kSum)) /
                   100;
        },
        2);
}

CASE(exact_weighted_and_ignored_classes)
{
    Tensor weights = torch::rand(CLASSES) + 0.1;
    train(mlp(), [&](auto &output, auto &labels) {
        Tensor loss = F::cross_entropy(
            output, labels,
            F::CrossEntropyFuncOptions().weight(weights).ignore_index(1).label_smoothing(0.1));
        record("before backward", loss);
        return loss + torch::nll_loss(output.log_softmax(1), labels.clamp_max(2), {}, at::Reduction::Mean, 2);
    });
}

CASE(exact_sums_divided_by_the_batch)
{
    train(mlp(), [](auto &output, auto &labels) {
        Tensor wanted = F::one_hot(labels, CLASSES).to(torch::kDouble);
        Tensor first = torch::mse_loss(output, wanted, at::Reduction::Sum);
        first += 0.3 * (output - 1).square().sum();
        first /= output.size(0);
        Tensor second =
            F::kl_div(output.log_softmax(1), wanted, F::KLDivFuncOptions().reduction(torch::kBatchMean));
        return first + second + torch::l1_loss(output, wanted, at::Reduction::Sum) / wanted.sum();
    });
}

CASE(exact_every_other_loss)
{
    for (int64_t how : {at::Reduction::Sum, at::Reduction::Mean}) {
        train(mlp(), [&](auto &y, auto &labels) {
            Tensor hot = F::one_hot(labels, CLASSES).to(torch::kDouble), sign = 2 * hot - 1,
                   first = sign.select(1, 0);
            Tensor steps = torch::stack({y, -y, y / 2}).log_softmax(2),
                   words = labels.remainder(3).unsqueeze(1) + 1;
            std::vector<int64_t> lengths(y.size(0), 3), ones(y.size(0), 1);
            Tensor all = torch::stack({
                torch::binary_cross_entropy(y.sigmoid(), hot, {}, how),
                torch::binary_cross_entropy_with_logits(y, hot, {}, torch::full(CLASSES, 2.0), how),
                torch::multi_margin_loss(y, labels, 2, 1, {}, how),
                torch::smooth_l1_loss(y, hot, how, 0.5),
                torch::huber_loss(y, hot, how, 0.5),
                torch::soft_margin_loss(y, sign, how),
                torch::multilabel_margin_loss(y, hot.to(torch::kLong) - 1, how),
                torch::hinge_embedding_loss(y, sign, 0.5, how),
                torch::margin_ranking_loss(y, hot, sign, 0.1, how),
                torch::cosine_embedding_loss(y, hot, first, 0.1, how),
                torch::poisson_nll_loss(y, hot, true, false, 1e-8, how),
                torch::triplet_margin_loss(y, hot, -hot, 1, 2, 1e-6, false, how),
                torch::nll_loss2d(y.view({-1, CLASSES, 1, 1}), labels.view({-1, 1, 1}), {}, how),
                torch::ctc_loss(steps, words, lengths, ones, 0, how),
                torch::ctc_loss(steps, words, torch::tensor(lengths), torch::tensor(ones), 0, how),
            });
            record("each", all);
            return all.mean() * 0.1;
        });
    }
}

CASE(exact_accumulation_unused_and_sparse)
{
    nn::Sequential model = mlp(200);
    nn::Embedding table(nn::EmbeddingOptions(CLASSES, CLASSES).sparse(true));
    Tensor rare = torch::ones(CLASSES, torch::requires_grad()),
           never = torch::ones(3, torch::requires_grad());
    optim::SGD optimizer(model->parameters(), 0.05), other({table->weight, rare, never}, 0.1);
    auto loader = load();
    int count = 0;
    for (auto &batch : *loader) {
        Tensor output = run(model, batch.data) + table(batch.target.add(1).remainder(CLASSES));
        Tensor chosen = batch.data.select(1, 0) > 1.8;
        if (chosen.any().item<bool>())
            output = output + chosen.unsqueeze(1) * rare;
        (cross_entropy(output, batch.target) / 2).backward();
        if (++count % 2)
            continue;
        for (optim::Optimizer *each : {&optimizer, &other}) {
            each->step();
            each->zero_grad(count % 4 == 0);
        }
    }
    TORCH_CHECK(!never.grad().defined());
    record(*model);
    record("others", torch::cat({table->weight.flatten(), rare}));
}

CASE(exact_updates_by_hand_with_noise_and_an_attack)
{
    nn::Sequential model = mlp();
    Tensor scale = torch::ones(CLASSES, torch::requires_grad());
    optim::SGD optimizer(model->parameters(), 0.05);
    auto loader = load();
    for (auto &batch : *loader) {
        Tensor shift = torch::zeros_like(batch.data).requires_grad_();
        for (int i = 0; i < 2; i++)
            cross_entropy(model->forward(batch.data + shift), batch.target).backward();
        Tensor more = torch::autograd::grad({cross_entropy(model->forward(batch.data + shift), batch.target)},
                                            {shift})[0];
        optimizer.zero_grad();
        cross_entropy(run(model, batch.data + shift.grad() + more) * scale, batch.target).backward();
        optimizer.step();
        torch::NoGradGuard no_grad;
        scale -= 0.1 * scale.grad() + 0.01 * torch::randn_like(scale);
        scale.grad().zero_();
    }
    record(*model);
    record("scale", scale);
}

CASE(exact_returned_gradients_and_a_penalty)
{
    nn::Sequential model = mlp();
    std::vector<Tensor> trained = model->parameters();
    Tensor heat = trained.emplace_back(torch::ones(1, torch::requires_grad()));
    auto loader = load();
    for (auto &batch : *loader) {
        Tensor output = run(model, batch.data.requires_grad_());
        Tensor slope =
            torch::autograd::grad({output}, {batch.data}, {torch::ones_like(output)}, true, true)[0];
        Tensor loss = cross_entropy(output / heat, batch.target) + slope.square().mean();
        auto gradients = torch::autograd::grad({loss}, trained);
        torch::NoGradGuard no_grad;
        for (size_t i = 0; i < gradients.size(); i++)
            trained[i] -= 0.1 * gradients[i];
    }
    record("heat", heat);
    record(*model);
}

// Runs a backward pass inside another, as activation checkpointing does.
struct Recomputed : torch::autograd::Function<Recomputed> {
    inline static nn::Linear *layer;
    static Tensor forward(torch::autograd::AutogradContext *context, const Tensor &input)
    {
        context->save_for_backward({input});
        return (*layer)(input);
    }
    static std::vector<Tensor> backward(torch::autograd::AutogradContext *context,
                                        std::vector<Tensor> gradients)
    {
        torch::AutoGradMode grad(true);
        Tensor input = context->get_saved_variables()[0].detach().requires_grad_();
        (*layer)(input).backward(gradients[0]);
        return {input.grad()};
    }
};

CASE(exact_layer_recomputed_twice)
{
    static nn::Linear layer(200, 200);
    Recomputed::layer = &layer;
    auto recomputed = [](const Tensor &input) { return Recomputed::apply(input).tanh(); };
    train(nn::Sequential(nn::Linear(FEATURES, 200), nn::Functional(recomputed), nn::Functional(recomputed),
                         nn::Linear(200, CLASSES)));
    record(*layer);
}

CASE(exact_two_models_in_turn)
{
    nn::Sequential maker(nn::Linear(FEATURES, FEATURES)), critic = normed();
    optim::SGD making(maker->parameters(), 0.05), judging(critic->parameters(), 0.05);
    for (int i = 0; i < 2; i++) {
        auto loader = load();
        for (auto &batch : *loader) {
            Tensor fake = run(maker, batch.data), zeros = torch::zeros_like(batch.target);
            judging.zero_grad();
            cross_entropy(critic->forward(batch.data), batch.target).backward();
            cross_entropy(critic->forward(fake.detach()), zeros).backward();
            judging.step();
            making.zero_grad();
            cross_entropy(critic->forward(fake), batch.target).backward();
            making.step();
        }
    }
    record(*maker);
    record(*critic);
}
