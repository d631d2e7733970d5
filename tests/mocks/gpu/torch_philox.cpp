// The offset of PyTorch's CUDA generator, and the flag that makes cuDNN build an RNN's dropout state anew.
// tests/gpu/mock_cudnn.py draws from this generator, and has the rest of its methods.
#include <cstdint>
#include <cstdlib>

struct Philox {
    uint64_t seed, offset;
    bool keeps_rnn_state;
} mock_philox;

namespace at
{
struct CUDAGeneratorImpl {
    uint64_t get_offset() const;
    void set_offset(uint64_t offset);
    void set_philox_offset_per_thread(uint64_t offset);
};

uint64_t CUDAGeneratorImpl::get_offset() const
{
    return mock_philox.offset;
}

void CUDAGeneratorImpl::set_offset(uint64_t offset)
{
    set_philox_offset_per_thread(offset);
    mock_philox.keeps_rnn_state = false;
}

void CUDAGeneratorImpl::set_philox_offset_per_thread(uint64_t offset)
{
    if (offset % 4)
        std::abort();
    mock_philox.offset = offset;
}
} // namespace at
