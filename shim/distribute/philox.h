/* PyTorch's CUDA generator, for scripts and compiled programs. It is a Philox generator, whose state is a
 * seed and an offset. `generator` is an at::CUDAGeneratorImpl.
 *
 * cuDNN's RNNs draw their dropout from a state of their own, one for each GPU. Setting the generator's seed,
 * state or offset makes the next such RNN build that state anew from the generator, and wait for the GPU. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Moves the generator to a multiple of 4, and leaves cuDNN's state alone. `is_own` says whether the offset
 * lies in the rank's own stream. */
void hvd_philox_seek(void *generator, uint64_t offset, int64_t is_own);
bool hvd_philox_is_own(void);

/* Makes the next RNN with dropout build cuDNN's state anew. */
void hvd_philox_reset_rnn_state(void *generator);
