"""A script for three ranks that sums 16-bit floats. Each rank's own part of a gradient is exact."""

import torch
from torch import nn
from torch.utils.data import DataLoader
from train import case, run_cases

# The ranks' parts of the mean are 256 or 2048, 1 and 1. Each 1 is lost if the sum is rounded after it.
ROWS = {torch.bfloat16: (512, 512, 4, 4), torch.float16: (4096, 4096, 4, 4)}


class Scale(nn.Module):
    def __init__(self, width, dtype):
        super().__init__()
        self.wide = nn.Parameter(torch.ones(width, dtype=dtype))
        self.narrow = nn.Parameter(torch.ones(3, dtype=dtype))
        self.gathered = nn.Parameter(torch.ones(width, dtype=dtype))

    def forward(self, x):
        # The gradient of a gathered tensor is summed at once, and not in a bucket.
        ones = (x * 0 + self.gathered).flip(0)[0]
        return x * self.wide, x[:, :3] * self.narrow, x * ones


def gradients_of(width, dtype, steps=3):
    """Returns the least and the greatest value of each gradient, without the columns' signs."""
    model, signs = Scale(width, dtype).cuda(), torch.ones(width, dtype=dtype)
    signs[1::3] = -1
    for x in DataLoader(torch.tensor(ROWS[dtype] * steps, dtype=dtype)[:, None] * signs, 4):
        model.zero_grad()
        sum(output.sum(1, dtype=torch.float32) for output in model(x.cuda())).mean().backward()
    gradients = {name: each.grad.cpu() * signs[: len(each)] for name, each in model.named_parameters()}
    return {name: torch.stack(each.float().aminmax()) for name, each in gradients.items()}


@case
def bf16():
    return gradients_of(1001, torch.bfloat16)


@case
def fp16():
    return gradients_of(1001, torch.float16)


@case
def bf16_beyond_the_buffer():
    return gradients_of((8 << 20) + 5, torch.bfloat16, steps=1)


if __name__ == "__main__":
    run_cases(torch.float32)
