"""A convolutional net on Fashion-MNIST, written for one process: python fashion.py [FOLDER]"""

import gzip
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def load(folder: Path, part: str) -> TensorDataset:
    images, labels = (
        torch.frombuffer(
            bytearray(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())), dtype=torch.uint8
        )
        for name in ("images-idx3", "labels-idx1")
    )
    return TensorDataset(images[16:].view(-1, 1, 28, 28) / 255, labels[8:].long())


def main() -> None:
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist")
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)  # so that rounding does not reach the digits that are printed
    training, test = (
        DataLoader(load(folder, "train"), 128, shuffle=True),
        DataLoader(load(folder, "t10k"), 500),
    )
    blocks = [
        nn.Sequential(
            nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)
        )
        for before, after in ((1, 16), (16, 32))
    ]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=len(training))
    start = time.perf_counter()
    seen, total, hits = 0, 0.0, 0
    for x, y in training:
        optimizer.zero_grad()
        out = model(x)
        loss = nn.functional.cross_entropy(out, y)
        loss.backward()
        optimizer.step()
        schedule.step()
        seen += len(x)
        total += loss.item() * len(x)
        hits += int((out.argmax(1) == y).sum())
    seconds = time.perf_counter() - start
    model.eval()
    with torch.no_grad():
        right = sum(int((model(x).argmax(1) == y).sum()) for x, y in test)
    print(
        f"{seen} samples, loss {total / seen:.6f}, {hits} right; in the test {right} of {len(test.dataset)}"
    )
    print(f"after {seconds:.2f} s")


if __name__ == "__main__":
    main()
