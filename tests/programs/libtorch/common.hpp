// What the cases share: data, a model, a loop, and the record that tests compare.
#pragma once

#include <torch/torch.h>

#include <atomic>
#include <map>
#include <sstream>

namespace nn = torch::nn;
namespace F = torch::nn::functional;
namespace optim = torch::optim;
using torch::Tensor;
using Loss = std::function<Tensor(const Tensor &output, const Tensor &labels)>;

// No number of ranks divides the batch, and the last one of an epoch is short.
constexpr int64_t SAMPLES = 610, BATCH = 25, FEATURES = 12, CLASSES = 4;

inline std::map<std::string, void (*)()> cases;
inline std::map<std::string, std::vector<double>> values;
inline int64_t rows; // that this process has multiplied while it was counting
inline bool is_counting;

struct Counting {
    Counting()
    {
        is_counting = true;
    }
    ~Counting()
    {
        is_counting = false;
    }
};

#define CASE(name)                                                   \
    static void name();                                              \
    static const bool name##_is_known = (cases[#name] = name, true); \
    static void name()

inline int rank()
{
    const char *text = std::getenv("HVDSHIM_RANK");
    return text ? std::stoi(text) : 0;
}

inline void record(const std::string &name, const Tensor &tensor)
{
    Tensor flat = tensor.detach().cpu().to(torch::kDouble).flatten().slice(0, 0, 600).contiguous();
    values[name].insert(values[name].end(), flat.data_ptr<double>(), flat.data_ptr<double>() + flat.numel());
}

inline void record(const nn::Module &model)
{
    for (const Tensor &tensor : model.parameters())
        record("weights", tensor);
    for (const Tensor &tensor : model.buffers())
        record("buffers", tensor);
}

struct Samples : torch::data::Dataset<Samples> {
    Tensor inputs, labels;
    explicit Samples(int64_t count = SAMPLES)
        : inputs(torch::randn({count, FEATURES})), labels(inputs.slice(1, 0, CLASSES).argmax(1))
    {
    }
    torch::data::Example<> get(size_t index) override
    {
        return {inputs[int64_t(index)], labels[int64_t(index)]};
    }
    c10::optional<size_t> size() const override
    {
        return inputs.size(0);
    }
};

template <class Sampler = torch::data::samplers::RandomSampler>
auto load(Samples samples = Samples(), size_t workers = 0, size_t batch = BATCH)
{
    return torch::data::make_data_loader<Sampler>(samples.map(torch::data::transforms::Stack<>()),
                                                  torch::data::DataLoaderOptions(batch).workers(workers));
}

inline nn::Sequential mlp(int64_t width = 16)
{
    return nn::Sequential(nn::Linear(FEATURES, width), nn::Tanh(), nn::Linear(width, width), nn::Tanh(),
                          nn::Linear(width, CLASSES));
}

inline Tensor cross_entropy(const Tensor &output, const Tensor &labels)
{
    return F::cross_entropy(output, labels);
}

inline Tensor run(nn::Sequential &model, const Tensor &inputs)
{
    Counting counting;
    return model->forward(inputs);
}

template <class Loader>
void epoch(nn::Sequential &model, optim::Optimizer &optimizer, Loader &loader,
           const Loss &loss_of = cross_entropy)
{
    for (auto &batch : *loader) {
        optimizer.zero_grad();
        Tensor loss = loss_of(run(model, batch.data), batch.target);
        loss.backward();
        record("norms", torch::tensor(nn::utils::clip_grad_norm_(model->parameters(), 0.7)));
        optimizer.step();
        record("losses", loss);
    }
}

inline void train(nn::Sequential model, const Loss &loss_of = cross_entropy, size_t workers = 0)
{
    optim::SGD optimizer(model->parameters(), optim::SGDOptions(0.05).momentum(0.9));
    auto loader = load(Samples(), workers);
    for (int i = 0; i < 3; i++)
        epoch(model, optimizer, loader, loss_of);
    record(*model);
}
