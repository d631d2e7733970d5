"""Makes torch.cuda answer for the mock of PyTorch's CUDA backend."""

import ctypes
import os
from types import SimpleNamespace

import torch

library = ctypes.CDLL(os.path.join(os.environ["GPU_MOCKS"], "libtorch_mock.so"))
library.mock_torch_stream.restype = ctypes.c_void_p
generator = torch.Generator().manual_seed(torch.initial_seed())
library.mock_torch_use_generator(ctypes.c_void_p(generator._cdata))

vars(torch.cuda).update(
    _lazy_init=lambda: None,
    empty_cache=lambda: None,
    is_initialized=lambda: True,
    current_stream=lambda device: SimpleNamespace(cuda_stream=library.mock_torch_stream()),
    default_generators=(generator,),
    manual_seed_all=generator.manual_seed,
)
