"""Counts the passes in which a gradient had left before the layer below began its backward."""

import exact  # noqa: F401
import torch
from common import WIDE, case, loader, mlp, run_cases, train
from torch import nn


def watch(own_hook):
    model, gone = mlp(nn.Linear(WIDE, WIDE), width=WIDE), []
    weight = model[2].weight

    def look(_module, _inputs, output):
        output.register_hook(lambda _: gone.append(weight.grad is None))

    def before_step():
        if own_hook and len(gone) == 3:  # after the shim's
            weight.register_post_accumulate_grad_hook(lambda parameter: parameter.grad.norm() and None)

    model[1].register_forward_hook(look)
    values = train(model, batches=loader(), epochs=1, before_step=before_step)
    print("with" if own_hook else "without", "a hook:", sum(gone[3:]), flush=True)
    return values


@case
def early():
    return watch(False)


@case
def hooked():
    return watch(True)


if __name__ == "__main__":
    run_cases(torch.float64)
