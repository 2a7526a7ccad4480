"""Random ops cannot match PyTorch's numbers, so their distributions are compared."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import Exported

COUNT = 20_000
WEIGHTS = [0.1, 0.0, 0.6, 0.3]

DRAWS = {
    "rand": torch.rand_like,
    "rand_again": torch.rand_like,
    "randn": torch.randn_like,
    "uniform": lambda x: x.clone().uniform_(-2, 5),
    "normal": lambda x: torch.normal(x * 3, 0.5),
    "exponential": lambda x: x.clone().exponential_(2),
    "randint": lambda x: torch.randint(-3, 4, x.shape),
    "bernoulli": lambda x: x.clone().bernoulli_(0.2) + torch.bernoulli(x * 0.7),
    "multinomial": lambda x: torch.multinomial(x[:, None] * torch.tensor(WEIGHTS), 2)[:, 1],
    "with_replacement": lambda x: torch.multinomial(torch.tensor(WEIGHTS), COUNT, replacement=True),
    "randperm": lambda x: torch.randperm(COUNT),
}
LAYERS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "channels": lambda x: F.dropout1d(x[:, None, None].repeat(1, 1, 2), 0.3).sum((1, 2)),
    "alpha": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[:, None, None]] * 3, dropout_p=0.3).flatten(),
}


class Draws(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(()))
        for name in DRAWS | LAYERS:
            self.register_buffer(name + "_values", torch.zeros(COUNT))

    def forward(self, x):
        drawn = {name: draw(x) for name, draw in (DRAWS | LAYERS).items()}
        for name, values in drawn.items():
            self.get_buffer(name + "_values").copy_(values)
        return x.mean() * self.w, {name: drawn[name] for name in LAYERS}


def distance(a, b):
    """Kolmogorov and Smirnov's, with a little room for rounding."""
    a, b = a.float().sort().values, b.float().sort().values
    points = torch.cat([a, b]) + 1e-5
    return (torch.searchsorted(a, points) - torch.searchsorted(b, points)).abs().max() / COUNT


def test_distributions_in_training_and_layers_in_evaluation(tmp_path):
    batch = {"x": torch.ones(COUNT)}
    exported = Exported(tmp_path, Draws(), batch, {"x": ()})
    drawn = exported.run(exported.compile(), [batch]).weights
    for name, draw in (DRAWS | LAYERS).items():
        # Two samples of one distribution are this far apart once in 100,000 times.
        assert distance(drawn[name + "_values"], draw(batch["x"])) < 0.025, name
    assert torch.corrcoef(torch.stack([drawn["rand_values"], drawn["rand_again_values"]]))[0, 1].abs() < 0.04

    outputs = exported.run(exported.compile(eval=True), [batch]).outputs
    expected = {"dropout": 1, "channels": 2, "alpha": 1, "rrelu": -(1 / 8 + 1 / 3) / 2, "attention": 1}
    for name, value in expected.items():
        torch.testing.assert_close(outputs[name], batch["x"] * value)
