"""A script for three ranks that sums 16-bit floats. Each rank has one row, so its part of a sum is exact."""

import torch
from torch import nn
from train import case, run_cases

# Rounding the first two rows' sum loses the second row, and then the third is lost too.
ROWS = {torch.bfloat16: (256, 1, 1), torch.float16: (2048, 1, 1)}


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


def gradients_of(width, dtype):
    """Returns the distinct values of each gradient."""
    model, signs = Scale(width, dtype).cuda(), 1 - 2 * (torch.arange(width) % 3 == 1)
    x = (torch.tensor(ROWS[dtype])[:, None] * signs).to(dtype).cuda()
    sum(output.float().sum() for output in model(x)).backward()
    return {
        name: (each.grad.cpu().float() * signs[: len(each)]).unique()
        for name, each in model.named_parameters()
    }


@case
def bf16():
    return gradients_of(1001, torch.bfloat16)


@case
def fp16():
    return gradients_of(1001, torch.float16)


@case
def bf16_beyond_the_buffer():
    return gradients_of((8 << 20) + 5, torch.bfloat16)


if __name__ == "__main__":
    run_cases(torch.float32)
