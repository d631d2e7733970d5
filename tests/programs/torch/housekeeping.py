"""Trains, and keeps files as scripts do. Its argument is the rank that dawdles, to let others get ahead."""

import csv
import glob
import logging
import os
import shutil
import sqlite3
import sys
import tarfile
import tempfile
import time
from pathlib import Path

os.mkdir("before-import")

import torch  # noqa: E402
from common import RANK, loader, mlp, record, train  # noqa: E402
from torch.utils.data import TensorDataset  # noqa: E402
from torch.utils.tensorboard import SummaryWriter  # noqa: E402


def dawdle():
    time.sleep(0.2 if int(sys.argv[1]) == RANK else 0)


def fetch():
    with tempfile.TemporaryDirectory() as remote:
        for part in range(4):
            torch.save(torch.randn(60, 10), f"{remote}/part{part}.pt")
        with tarfile.open("data.tar", "w") as archive:
            archive.add(remote, "data")
    dawdle()
    shutil.unpack_archive("data.tar")
    os.remove("data.tar")


torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
dawdle()
run = Path(f"runs/version_{len(os.listdir('runs'))}")
os.makedirs(run / "checkpoints")
if not os.path.exists("data"):
    fetch()
x = torch.cat([torch.load(name) for name in sorted(glob.glob("data/*.pt"))])
batches, model = loader(TensorDataset(x, x[:, :4].argmax(1))), mlp()
optimizer, first = torch.optim.Adam(model.parameters(), 0.01), 0
if os.path.exists("last.pt"):
    first, weights, state = torch.load("last.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)

logging.basicConfig(filename="train.log", level=logging.INFO, format="%(message)s")
board, database = SummaryWriter(run / "board"), sqlite3.connect("metrics.db")
database.execute("pragma journal_mode = wal")
database.execute(f"create table run{first} (epoch integer primary key, loss real)")
for epoch in range(first, first + 3):
    loss = round(train(model, optimizer, batches, epochs=1)["losses"].mean().item(), 6)
    dawdle()
    logging.info("epoch %d: %f", epoch, loss)
    print(f"epoch {epoch}")
    board.add_scalar("loss", loss, epoch)
    with database:
        database.execute(f"insert into run{first} values (?, ?)", (epoch, loss))
    with open("history.csv", "a") as file:
        csv.writer(file).writerow([epoch, loss])
    torch.save((epoch + 1, model.state_dict(), optimizer.state_dict()), "last.tmp")
    os.replace("last.tmp", "last.pt")
    shutil.copy2("last.pt", run / f"checkpoints/{epoch}.pt")
    for old in sorted(Path("runs").glob("*/checkpoints/*.pt"))[:-2]:
        old.unlink()
    Path("latest").unlink(missing_ok=True)
    Path("latest").symlink_to(run / f"checkpoints/{epoch}.pt")
    model.load_state_dict(torch.load("latest")[1])
board.close()
shutil.rmtree("before-import")
rows = [line for line in database.iterdump()]
database.close()
texts = [Path(name).read_text() for name in ("train.log", "history.csv")]
record(
    {
        "run": {
            "values": model.state_dict(),
            "read back": [rows, texts, sorted(glob.glob("runs/*/checkpoints/*"))],
        }
    }
)
