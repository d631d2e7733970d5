// What tests/gpu/reducer_program.py does, for libtorch. These cases need the mocks.
#pragma once

#include "common.hpp"

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <dlfcn.h>

template <class Result> Result mock(const char *name)
{
    return reinterpret_cast<Result (*)()>(dlsym(RTLD_DEFAULT, name))();
}

inline void wait_stream(c10::Stream waiting, c10::Stream awaited)
{
    c10::Event event(c10::kCUDA);
    event.record(awaited);
    event.block(waiting);
}

struct Layers {
    static constexpr int64_t COUNT = 8, WIDTH = 192, BYTES = WIDTH * WIDTH * sizeof(double);
    std::vector<Tensor> weights;
    std::unique_ptr<optim::SGD> optimizer;
    Tensor inputs;

    static Tensor noise(int64_t rows, int number)
    {
        return (torch::arange(double(rows * WIDTH)).square() * (number + 0.1)).sin().view({rows, WIDTH});
    }

    explicit Layers(c10::Device device)
    {
        for (int i = 0; i < COUNT; i++)
            weights.push_back((noise(WIDTH, i) / 10).to(device).requires_grad_());
        optimizer = std::make_unique<optim::SGD>(weights, 0.1);
        inputs = noise(8, std::getenv("HVDSHIM_DATA_PARTITION") ? rank() : 0).to(device);
    }

    // The layers from `rare` on are left out. Backward waits for the whole GPU before the first layer.
    Tensor loss(int rare = COUNT)
    {
        Tensor hidden = inputs.mm(weights[0]);
        if (hidden.is_cuda())
            hidden.register_hook([](const Tensor &) { mock<void>("mock_torch_synchronize"); });
        for (int i = 1; i < rare; i++)
            hidden = hidden.tanh().mm(weights[i]);
        return hidden.square().mean();
    }

    void record_gradients(const std::string &name)
    {
        for (const Tensor &each : weights)
            record(name, each.grad());
    }
};

CASE(reducer_rare_branch)
{
    for (c10::Device device : {torch::kCPU, torch::kCUDA}) {
        Layers layers(device);
        for (int lacking : {-1, -1, 1, 0, -1})
            layers.loss(std::getenv("HVDSHIM_DATA_PARTITION") && lacking == rank() ? 2 : Layers::COUNT)
                .backward();
        layers.record_gradients(device.is_cuda() ? "cuda" : "cpu");
    }
}

CASE(reducer_accumulation)
{
    Layers layers(torch::kCUDA);
    std::vector<long> peaks;
    for (int pass = 0; pass < 3; pass++) {
        mock<void>("mock_torch_reset_peak");
        layers.loss().backward();
        peaks.push_back(mock<long>("mock_torch_peak"));
    }
    values["more_layers_held"] = {double(peaks[2] - peaks[0]) / Layers::BYTES};
}

CASE(reducer_side_stream)
{
    Layers layers(torch::kCUDA);
    c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
    c10::Device gpu = layers.inputs.device();
    c10::Stream main = cuda.getStream(gpu), side = cuda.getStreamFromGlobalPool(gpu);
    for (int pass = 0; pass < 2; pass++) {
        wait_stream(side, main);
        Tensor loss = (c10::StreamGuard(side), layers.loss());
        wait_stream(main, side);
        loss.backward();
        layers.optimizer->zero_grad(true);
        // The gradients' memory is the side stream's again, and their sums must not land in it.
        std::vector<Tensor> sevens;
        sevens.reserve(2UL * Layers::COUNT);
        c10::StreamGuard guard(side);
        for (int i = 0; i < 2 * Layers::COUNT; i++)
            sevens.push_back(torch::full({Layers::WIDTH, Layers::WIDTH}, 7.0).to(gpu));
        sevens.back().cpu();
        mock<void>("mock_torch_synchronize");
        for (const Tensor &each : sevens)
            values["overwritten"].push_back(!each.cpu().eq(7).all().item<bool>());
    }
}
