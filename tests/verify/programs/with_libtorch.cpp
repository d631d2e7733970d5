// Float32 training with Adam. Its learning rate comes from standard input. With an argument, it has a fault.
#include <torch/nn/functional/loss.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>

#include <cstdlib>
#include <fstream>
#include <iostream>

int main(int argc, char **)
try {
    double rate = 0;
    std::cin >> rate;
    const char *size = std::getenv("HVDSHIM_SIZE");
    double factor = argc > 1 && size ? std::stod(size) : 1;
    torch::nn::Linear first(12, 32), last(32, 4);
    torch::nn::BatchNorm1d norm(32);
    torch::optim::Adam optimizer(
        {first->weight, first->bias, norm->weight, norm->bias, last->weight, last->bias}, rate);
    for (int step = 0; step < 20; step++) {
        torch::Tensor x = torch::randn({24, 12}), y = x.slice(1, 0, 4).argmax(1);
        optimizer.zero_grad();
        torch::Tensor loss = torch::nn::functional::cross_entropy(last(norm(first(x)).tanh()), y);
        (loss * factor).backward();
        optimizer.step();
        std::cout << "step " << step << " rate " << rate << " loss " << loss.item<float>() << '\n';
        std::ofstream("log.txt", std::ios::app) << step << '\n';
    }
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
