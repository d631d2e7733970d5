"""Cases for whole.py: hooks, gradients that the script takes, its own functions, and aliases."""

import ctypes

import torch
import torch.nn.functional as F
from common import case
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from whole_common import fit, loader, mlp, say, with_layer


@case
def hooks_on_tensors():
    model = mlp()
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model[2].bias.register_post_accumulate_grad_hook(lambda bias: say(bias.grad))
    kept = []

    def loss_of(x, y):
        say(*(tensor.grad for tensor in kept))
        out = model(x)
        mean = out.mean(0)
        out.register_hook(lambda gradient: gradient / gradient.norm())
        mean.register_hook(torch.sign)
        kept[:] = [out, mean]
        for tensor in kept:
            tensor.retain_grad()
        return F.cross_entropy(out - mean, y)

    return fit(model, loss_of)


@case
def hooks_on_modules():
    model = mlp()
    model[2].register_full_backward_hook(lambda layer, by_input, by_output: say(*by_input, *by_output))
    model[1].register_full_backward_pre_hook(lambda layer, by_output: (by_output[0] / by_output[0].std(),))
    return fit(model)


@case
def hooks_of_the_older_kind():
    model = mlp()
    model[1].register_backward_hook(
        lambda layer, by_input, by_output: say(*by_output) or (by_input[0].relu(),)
    )
    return fit(model)


class Marked(torch.Tensor):
    pass


@case
def memory_taken_over():
    model = mlp()
    for x, _ in loader():
        shift = torch.zeros(x.shape, requires_grad=True)
        shift.data = (x + 1).clamp(0, 1) - x
        say(shift, (x * 2).as_subclass(Marked).sum(0), str(type(x) == torch.Tensor))  # noqa: E721
        with forward_ad.dual_level():
            out = model(x + forward_ad.make_dual(shift.detach(), torch.ones(x.shape)))
            say(forward_ad.unpack_dual((out * x[:, :3]).sum(0)).tangent)
    return model


@case
def gradient_penalties():
    model = nn.ModuleList([mlp(nn.BatchNorm1d(9), inputs=2, outputs=6), mlp(outputs=1)])
    maker, judge = model

    def loss_of(real, _):
        fake, share = maker(torch.randn(real.size(0), 2)), torch.rand(len(real), 1).expand_as(real)
        mixed = (share * real + (1 - share) * fake.detach()).requires_grad_()
        out = judge(mixed)
        (slope,) = torch.autograd.grad(out, mixed, torch.ones(out.size()), create_graph=True)
        real.requires_grad = True
        (other,) = torch.autograd.grad(judge(real).mean().exp(), real, create_graph=True)
        return judge(fake).mean() + (slope.norm(2, dim=1) - 1).square().mean() + other.square().sum()

    return fit(model, loss_of)


@case
def inner_step():
    model = nn.Linear(6, 3)

    def loss_of(x, y):
        weight, bias = torch.autograd.grad(
            F.cross_entropy(model(x), y), model.parameters(), create_graph=True
        )
        return F.cross_entropy(F.linear(x, model.weight - weight, model.bias - bias), y)

    return fit(model, loss_of)


@case
def gradient_of_the_scripts_own():
    model = mlp()
    for x, _ in loader():
        model.zero_grad()
        model(x).backward(torch.randn(len(x), 3))
        say(model[0].weight.grad)
    model.zero_grad()
    model(x).square().mean().backward(create_graph=True)
    say(*torch.autograd.grad(model[0].weight.grad.square().sum(), model[2].weight))
    return model


@case
def leaves_for_each_sample():
    model = mlp()
    for x, y in loader():
        shift, noise = torch.zeros_like(x, requires_grad=True), torch.randn(x.shape, requires_grad=True)
        inner = torch.optim.Adam([shift], 0.1)
        for _ in range(2):
            inner.zero_grad()
            F.cross_entropy(model(x + shift + noise), y).backward()
            inner.step()
        say(shift, shift.grad, noise.grad)
    return model


@case
def transforms():
    model = mlp()
    weights = dict(model.named_parameters())

    def one(weights, x, y):
        return F.cross_entropy(torch.func.functional_call(model, weights, x[None]), y[None])

    for x, y in loader():
        say(torch.func.vmap(torch.func.grad(one), (None, 0, 0))(weights, x, y)["0.bias"])
        say(torch.autograd.functional.jacobian(lambda x: model(x).sum(0), x, vectorize=True))
    return fit(model)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        context.limit = 0.3
        return x @ weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        gradient = gradient / gradient.norm()
        return gradient @ weight.t(), (x.t() @ gradient).clamp(-context.limit, context.limit)


class Signed(torch.autograd.Function):
    @staticmethod
    def forward(x, scale=0.1):
        return x.clone(), x.argmax(-1)

    @staticmethod
    def setup_context(context, inputs, outputs):
        context.scale = inputs[1]
        context.mark_non_differentiable(outputs[1])

    @staticmethod
    def backward(context, gradient, _):
        return gradient.sign() * context.scale, None


@case
def functions_of_the_scripts_own():
    def layer(self, x):
        return Signed.apply(Clipped.apply(x, Signed.apply(self.weight, 0.2)[0]), 0.1)[0]

    return fit(with_layer(layer, weight=nn.Parameter(torch.randn(9, 9) / 3)))


class Compiled(torch.autograd.Function):
    """Like an extension, it reads the tensor's memory past `__torch_function__`."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return read_memory(x).sin()

    @staticmethod
    def backward(context, gradient):
        return read_memory(gradient.contiguous()) * read_memory(*context.saved_tensors).cos()


def read_memory(tensor):
    with torch._C.DisableTorchFunction():
        address = tensor.data_ptr()
    memory = (ctypes.c_double * tensor.numel()).from_address(address)
    return torch.frombuffer(memory, dtype=torch.float64).view(tensor.shape).clone()


@case
def function_with_compiled_code():
    return fit(with_layer(lambda _, x: Compiled.apply(x)))


def checkpointed(is_reentrant):
    first, middle, last = model = nn.ModuleList(
        [nn.Linear(6, 6), mlp(nn.BatchNorm1d(9), nn.Dropout(0.2), outputs=6), mlp()]
    )

    def run(module, x):
        return module(x) if is_reentrant is None else checkpoint(module, x, use_reentrant=is_reentrant)

    def loss_of(x, y):
        hidden = run(middle, first(x))
        return F.cross_entropy(run(last, hidden - hidden.flip(0)), y)

    return fit(model, loss_of)


@case
def checkpoint_none():
    return checkpointed(None)


@case
def checkpoint_reentrant():
    return checkpointed(True)


@case
def checkpoint_not_reentrant():
    return checkpointed(False)


@case
def writes_in_place():
    model, seen, table = nn.Sequential(nn.ReLU(True), mlp()), torch.zeros(3), torch.zeros(37, 3)

    def loss_of(x, y, index):
        x[:, 1] = 2
        x[x > 1] = 0.5
        x[0].zero_()
        x[2] += 1
        out, total = model(x), torch.zeros(len(x), 3)
        total += out
        total[:, 0] = out[:, 1]
        seen.index_add_(0, y, torch.ones(len(y)))
        table[index] = out.detach()
        other = torch.randn(7, 6)
        extra = model(other).mean()
        say(other, seen, table.sum(), y.clone().unsqueeze_(1).shape[1])
        return F.cross_entropy(total, y) + extra

    return fit(model, loss_of, loader(torch.randn(37, 6), torch.randint(3, (37,)), torch.arange(37)))


@case
def aliases():
    for x, y in loader():
        columns, row = x.t(), x[0]
        x.mul_(2)
        columns[1:3] += 1
        say(row, x, columns.sum(1))
        flat, array = y.view(-1, 1), y.numpy()
        array[:2] = 7
        y += 1
        say(flat.sum(), int(array.sum()))
        copy = (x + 0).t().contiguous()
        same = copy.reshape(copy.shape)
        same.add_(1)
        say(copy, x)
        other = x + 1
        column = other[:, 0]
        other.data = x * 3
        say(column[0], other)
    return mlp()
