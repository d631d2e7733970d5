"""Backward passes that try the reducer on a GPU. Where a case gives gradients, the CPU's are the reference.
With partition = off, each rank takes its own half of a batch."""

import contextlib
import os

import torch
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint
from train import ON_MOCKS, RANK, WIDE, case, common, run_cases

if ON_MOCKS:
    import mock_torch
common.CASES.clear()
LAYER_BYTES = WIDE * WIDE * 8


def noise(rows, number):
    """The same in every call and on every rank, which random numbers are not under partition = off."""
    return (torch.arange(rows * WIDE).square() * (number + 0.1)).sin().view(rows, WIDE)


def batch(device, step, chosen=(1, 1)):
    """The first feature marks the halves that take the rare branch."""
    x = noise(8, step)
    x[:, 0] = torch.tensor(chosen).repeat_interleave(4)
    return (x.chunk(2)[RANK] if "HVDSHIM_DATA_PARTITION" in os.environ else x).to(device)


def layers(count):
    model = nn.Sequential(*(nn.Linear(WIDE, WIDE) for _ in range(count)))
    for number, layer in enumerate(model):
        layer.weight.data, layer.bias.data = noise(WIDE, number) / 10, noise(1, number)[0]
    return model


def gap_to_the_cpu(passes):
    """`passes` yields a model whenever its gradients are to be compared."""
    found = []
    for device in ("cpu", "cuda"):
        found.append([each.grad.cpu().clone() for model in passes(device) for each in model.parameters()])
    return torch.stack([(a - b).abs().max() / a.abs().max() for a, b in zip(*found)]).max()


class Waits(Function):
    """Its backward waits for the whole GPU, as loading a kernel does."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        if gradient.is_cuda:
            torch.cuda.synchronize()
        return gradient


class Gate(Function):
    """If it is shut, the graph reaches the layers before it, but their gradients are undefined."""

    @staticmethod
    def forward(context, x, is_open):
        context.is_open = is_open
        return x * is_open

    @staticmethod
    def backward(context, gradient):
        return gradient if context.is_open else None, None


class Rare(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.first, self.rare, self.branch = layers(1), layers(2), branch

    def forward(self, x):
        return self.branch(self.rare, Waits.apply(self.first(x)), bool(x[:, 0].any())).tanh()


def lacking(branch):
    def passes(device):
        model = Rare(branch).to(device)
        for step, chosen in enumerate([(1, 1), (1, 1), (1, 0), (0, 1), (0, 0)]):
            if step == 2:  # the other passes accumulate
                model.zero_grad()
            model(batch(device, step, chosen)).square().mean().backward()
        yield model

    return {"gap": gap_to_the_cpu(passes)}


def skip(rare, hidden, is_chosen):
    return hidden + rare(hidden) if is_chosen else hidden + 0


@case
def rare_branch():
    return lacking(skip)


@case
def undefined_gradients():
    return lacking(lambda rare, hidden, is_chosen: hidden + Gate.apply(rare(hidden), is_chosen))


@case
def rare_branch_in_checkpoints():
    """The second nested pass adds to gradients that have been sent."""

    def twice(rare, hidden, is_chosen):
        for _ in range(2):
            hidden = checkpoint(skip, rare, hidden, is_chosen, use_reentrant=True, preserve_rng_state=False)
        return hidden

    return lacking(twice)


class TwoStreams(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weights = nn.ParameterList(noise(WIDE, number).to(device) / 10 for number in range(6))
        self.gain = nn.Parameter(torch.ones(WIDE).to(device))
        self.side = torch.cuda.Stream() if device == "cuda" else None

    def on_side(self, x):
        main = torch.cuda.current_stream()
        if self.side:
            self.side.wait_stream(main)
            x.record_stream(self.side)
        with torch.cuda.stream(self.side) if self.side else contextlib.nullcontext():
            y = x @ self.aliased() + x @ self.weights[2] @ self.weights[3]
        if self.side:
            main.wait_stream(self.side)
            y.record_stream(main)
        return y

    def aliased(self):
        """These share a gradient, so the reducer copies it. That copy is the last work of the stream."""
        return (self.weights[4].view(-1) + self.weights[5].view(-1)).view(WIDE, WIDE)

    def on_main(self, x):
        return Waits.apply(x * self.gain) @ self.weights[0] @ self.weights[1]

    def forward(self, x, side_first):
        first, second = (self.on_side, self.on_main) if side_first else (self.on_main, self.on_side)
        return (first(x) + second(x)).square().mean()


def unsafe_frees():
    return mock_torch.library.mock_torch_unsafe_frees() if ON_MOCKS else 0


@case
def freed_on_a_side_stream():
    model, unsafe = TwoStreams("cuda"), 0
    for step in range(3):
        loss, before = model(batch("cuda", step), True), unsafe_frees()
        loss.backward()
        unsafe += unsafe_frees() - before
        if step:  # the second pass accumulates
            model.zero_grad()
    with torch.cuda.stream(model.side):  # it gets the gradients' memory, in which no sum may land any more
        sevens = [torch.full((WIDE, WIDE), 7.0).cuda() for _ in range(12)]
        sevens[-1].cpu()
    torch.cuda.synchronize()
    return {"overwritten": sum(bool((each.cpu() != 7).any()) for each in sevens), "unsafe_frees": unsafe}


@case
def held_back_on_a_side_stream():
    """The order changes in each pass, so the plan holds back the gradients of the stream that comes first.
    The wait for the whole GPU runs their sums first, unless those are ordered behind the side stream."""

    def passes(device):
        model = TwoStreams(device)
        for step in range(4):
            model.zero_grad()
            model(batch(device, step), step % 2).backward()
            yield model

    return {"gap": gap_to_the_cpu(passes)}


@case
def accumulation():
    peaks, places = [], []

    def passes(device):
        model = layers(8).to(device)
        for step in range(3):
            torch.cuda.reset_peak_memory_stats()
            model(batch(device, step)).square().mean().backward()
            peaks.append(torch.cuda.max_memory_allocated())
            places.append([each.grad.data_ptr() for each in model.parameters()])
        yield model

    gap = gap_to_the_cpu(passes)
    return {
        "gap": gap,
        "more_layers_held": (peaks[-1] - peaks[-3]) / LAYER_BYTES,
        "moved": places[-1] != places[-3],
    }


@case
def accumulation_in_16_bits():
    """In bf16, 256 + 1 is 256, so the ranks' halves of each gradient must be summed first."""
    model = nn.Linear(1, 1, bias=False).to("cuda", torch.bfloat16)
    model.weight.grad = torch.full_like(model.weight, 256)
    rows = 1 if os.environ.get("HVDSHIM_DATA_PARTITION") == "off" else 2
    for _ in range(4):
        model(torch.ones(rows, 1).to(model.weight)).sum().backward()
    return {"gap": abs(model.weight.grad.item() - 264)}


@case
def one_tensor_for_two_gradients():
    def passes(device):
        model = layers(2).to(device)
        model[0].weight.grad = model[1].weight.grad = torch.ones(WIDE, WIDE).to(device)
        model(batch(device, 0)).square().mean().backward()
        yield model

    return {"gap": gap_to_the_cpu(passes)}


if __name__ == "__main__":
    run_cases()
