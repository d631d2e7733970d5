"""`make demo`, on a little of its data."""

import gzip
import re
from pathlib import Path

from conftest import BUILD, ROOT
from ranks import CURRENT, installed

DATA = Path("/usr/share/datasets/fashion-mnist")
COUNTS = {"train": 8000, "t10k": 1000}


def test_the_demo_shows_both_modes(sandbox):
    for part, count in COUNTS.items():
        for kind, header, each in (("images-idx3", 16, 784), ("labels-idx1", 8, 1)):
            name = f"{part}-{kind}-ubyte.gz"
            with gzip.open(installed(DATA / name)) as file:
                start = bytearray(file.read(header + count * each))
            start[4:8] = count.to_bytes(4, "big")
            (sandbox.folder / name).write_bytes(gzip.compress(start, 1))
    # Other tests are using the build, so its sub-make and the installer are kept away from it.
    given = [f"BUILD={BUILD}", f"PYTHON={installed(CURRENT)}", "INSTALL_TORCH=", "MAKE=true"]
    out = sandbox.run("make", "-C", ROOT, "demo", f"DATA={sandbox.folder}", *given, timeout=600).out
    stock, preloaded = re.search(r"Test accuracy: (\S+)% stock, (\S+)% preloaded", out).groups()
    assert stock == preloaded
    statistics = re.findall(r" s   (8000 samples, loss .* of 1000)\n", out)
    assert statistics == statistics[:1] * 3 != []
    assert "Rank 0 trained on 4000 of 8000 samples." in out
