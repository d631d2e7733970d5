"""Cases for whole.py: kinds of model."""

import math

import torch
import torch.nn.functional as F
from common import case
from torch import nn
from whole_common import fit, loader, mlp, say, with_layer


@case
def variational_autoencoder():
    encoder, decoder = model = nn.ModuleList([mlp(outputs=4), mlp(inputs=2, outputs=6)])

    def loss_of(x):
        mean, spread = encoder(x.view(-1, 6)).chunk(2, 1)
        again = decoder(mean + torch.randn_like(mean) * (spread / 2).exp()).sigmoid()
        divergence = -0.5 * torch.sum(1 + spread - mean.pow(2) - spread.exp())
        return (F.binary_cross_entropy(again, x.view(-1, 6), reduction="sum") + divergence) / 11

    return fit(model, loss_of, loader(torch.rand(37, 2, 3)))


@case
def two_towers():
    model = nn.ModuleList([mlp(), mlp(inputs=5)])
    model.heat = nn.Parameter(torch.tensor(1.0))

    def loss_of(a, b):
        scores = model.heat.exp() * F.normalize(model[0](a), dim=-1) @ F.normalize(model[1](b), dim=-1).T
        labels = torch.arange(len(a))
        return F.cross_entropy(scores, labels) + F.cross_entropy(scores.t(), labels)

    return fit(model, loss_of, loader(torch.randn(37, 6), torch.randn(37, 5)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.out = nn.Embedding(13, 5), nn.LSTM(5, 6, 2), nn.Linear(6, 13)

    def forward(self, tokens, state):
        out, state = self.lstm(self.embedding(tokens), state)
        return F.log_softmax(self.out(out).view(-1, 13), dim=1), state


@case
def time_first_with_a_state():
    model, text, state = Recurrent(), torch.randint(13, (41, 7)), [torch.zeros(2, 7, 6)] * 2

    def loss_of(at):
        out, state[:] = model(text[at : at + 5], tuple(part.detach() for part in state))
        return F.nll_loss(out, text[at + 1 : at + 6].view(-1))

    return fit(model, loss_of, [[at] for at in range(0, 40, 5)], epochs=1)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places, self.drop = nn.Embedding(50, 8), nn.Embedding(8, 8), nn.Dropout(0.2)
        self.norm, self.mixing, self.head = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 50, bias=False)
        self.head.weight = self.tokens.weight
        self.register_buffer("mask", torch.ones(8, 8).tril())

    def forward(self, tokens, targets=None):
        rows, length = tokens.size()
        x = self.drop(self.tokens(tokens) + self.places(torch.arange(length)))
        parts = self.mixing(self.norm(x)).split(8, dim=2)
        query, key, value = (part.view(rows, length, 2, 4).transpose(1, 2) for part in parts)
        scores = (query @ key.transpose(-2, -1)).masked_fill(self.mask[:length, :length] == 0, -math.inf)
        x = x + (scores.softmax(-1) @ value).transpose(1, 2).contiguous().view(rows, length, 8)
        if targets is None:
            return self.head(x[:, [-1], :])
        return F.cross_entropy(self.head(x).view(-1, 50), targets.view(-1), ignore_index=-1)


@case
def language_model_without_a_loader():
    """A batch has as many rows as a row has tokens."""
    model, text, tokens = Decoder(), torch.randint(50, (300,)), torch.zeros(4, 1, dtype=torch.long)

    def loss_of():
        windows = torch.stack([text[at : at + 9] for at in torch.randint(290, (8,))])
        return model(windows[:, :-1].clone(), windows[:, 1:].clone())

    fit(model, loss_of, [()] * 3)
    with torch.no_grad():
        for _ in range(4):
            tokens = torch.cat((tokens, torch.multinomial(model(tokens)[:, -1].softmax(-1), 1)), 1)
    say(tokens)
    return model


@case
def encoder_with_padding():
    """In evaluation, PyTorch's fast path leaves zeros where the input is padded."""
    layer = nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2)
    batches = loader(torch.randn(37, 5, 6), torch.arange(5) >= torch.randint(2, 6, (37, 1)))
    fit(model, lambda x, padding: model(x, src_key_padding_mask=padding)[..., 0].square().mean(), batches)
    with torch.no_grad():
        say(*(model.eval()(x, src_key_padding_mask=padding).mean(1) for x, padding in batches))
    return model


@case
def policy_gradient():
    model, states, actions, gains = mlp(), torch.randn(20, 6), torch.randint(3, (20,)), torch.randn(20)

    def loss_of():
        chosen = torch.randperm(20)[:10]
        policy = torch.distributions.Categorical(logits=model(states[chosen]))
        say(policy.sample())
        return -(policy.log_prob(actions[chosen]) * gains[chosen]).mean() - 0.1 * policy.entropy().mean()

    return fit(model, loss_of, [()] * 2)


@case
def dropout_on_a_transposed_batch():
    return fit(with_layer(lambda _, x: F.dropout(x.t(), 0.3).t()))
