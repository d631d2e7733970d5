"""Ways in which programs write checkpoints, which drafts must not break."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

with tempfile.NamedTemporaryFile(suffix=".pt") as file:
    torch.save(1, file.name)
    assert torch.load(file.file) == 1

Path("next.pt").write_text("left by a crash")
with open("next.pt", "wb") as file:
    torch.save(2, file)
    assert torch.load("next.pt") == 2
    os.replace("next.pt", "last.pt")
assert (torch.load("last.pt"), os.path.exists("next.pt")) == (2, False)

with open("last.pt", "wb"):
    torch.save(3, "last.pt")
assert torch.load("last.pt") == 3

with ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda _: torch.save(torch.ones(10**5), "cache.pt"), range(40)))

os.symlink("last.pt", "link.pt")
os.makedirs(".last.pt.0.hvdshim/left by a lost host")
torch.save(4, Path("link.pt"))
assert (torch.load("last.pt"), os.path.islink("link.pt")) == (4, True)

with open("stream.pt", "wb") as file:
    file.write(b"first")
    file.flush()
    assert Path("stream.pt").read_bytes() == b"first"
    file.write(b" second")
assert Path("stream.pt").read_bytes() == b"first second"
print("done")
