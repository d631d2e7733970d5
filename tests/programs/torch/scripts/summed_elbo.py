"""A summed loss of PyTorch's plus a hand-written sum."""

import torch
from torch.utils.data import DataLoader

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
enc, dec = torch.nn.Linear(6, 2), torch.nn.Linear(2, 6)
opt = torch.optim.SGD([*enc.parameters(), *dec.parameters()], lr=0.01)
for x in DataLoader(torch.randn(160, 6), batch_size=8):
    code = enc(x)
    loss = torch.nn.functional.mse_loss(dec(code), x, reduction="sum") + code.square().sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"loss per sample {loss.item() / len(x):.6f}  encoder norm {enc.weight.norm():.9f}")
