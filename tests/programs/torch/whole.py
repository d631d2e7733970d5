"""Scripts that look across the batch. They must give the numbers and the weights of one process."""

import random
import sys

import numpy as np
import torch
import whole_autograd
import whole_data
import whole_models
import whole_native
from common import CASES, record
from whole_common import SAID

PARTS = [whole_autograd, whole_data, whole_models, whole_native]  # importing them registers their cases


def count_replays():
    """Of native modules, from now on."""
    plan, counts = sys.modules.get("_hvdshim.torch.sharded.replay.plan"), []
    if plan:
        replay = plan.Plan.replay
        plan.Plan.replay = lambda *given: counts.append(1) or replay(*given)
    return counts


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    results, replays = {}, count_replays()
    for name in sys.argv[1:] or CASES:
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        SAID.clear()
        replays.clear()
        values = CASES[name]().state_dict()
        results[name] = {
            "values": {**values, "said": [value for value in SAID if not isinstance(value, str)] or [0]},
            "words": [value for value in SAID if isinstance(value, str)],
            "replays": len(replays),
        }
    record(results)
