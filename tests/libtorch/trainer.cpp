// Programs for one process: trainer PREFIX runs the cases whose names begin so, and saves what they record.
// It is one translation unit because libtorch's headers take most of a minute to compile.
#include "exact.hpp"
#include "gpu.hpp"
#include "inexact.hpp"
#include "loaders.hpp"

#include <fstream>
#include <iomanip>

int main(int argc, char **argv)
try {
    torch::set_default_dtype(caffe2::TypeMeta::Make<double>());
    std::ostringstream json;
    json << std::setprecision(17);
    for (const auto &[name, run] : cases) {
        if (argc < 2 || name.rfind(argv[1], 0) != 0)
            continue;
        if (name != "unseeded")
            torch::manual_seed(1);
        values.clear();
        rows = 0;
        run();
        json << (json.tellp() ? "," : "{") << std::quoted(name) << ":{\"rows\":" << rows << ",\"values\":";
        for (const auto &[key, numbers] : values) {
            json << (key == values.begin()->first ? "{" : ",") << std::quoted(key) << ":";
            for (const double &number : numbers)
                json << (&number == numbers.data() ? "[" : ",") << number;
            json << "]";
        }
        json << "}}";
    }
    std::ofstream("results/" + std::to_string(rank()) + ".json") << json.str() << "}";
    return 0;
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
