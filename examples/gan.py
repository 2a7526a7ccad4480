"""A small GAN that learns a ring of points: two plans with their own optimisers, on an uneven split.

The noise comes in with the batch only so that PyTorch can be given the same; forward could draw it.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import lockstep
from examples.beside import Batch, eager_step, report


class Game(nn.Module):
    """The loss of one of the two players."""

    def __init__(self, generator: nn.Module, critic: nn.Module, player: str) -> None:
        super().__init__()
        self.generator, self.critic, self.player = generator, critic, player

    def forward(self, real: Tensor, noise: Tensor) -> Tensor:
        verdict = self.critic(self.generator(noise))
        if self.player == "generator":
            return F.softplus(-verdict).mean()
        return F.softplus(verdict).mean() + F.softplus(-self.critic(real)).mean()


def ring(rows: int) -> Batch:
    return {"real": F.normalize(torch.randn(rows, 2)) * 2 + 0.05 * torch.randn(rows, 2), "noise": torch.randn(rows, 8)}


def run(steps: int, compared: int) -> dict[str, float]:
    torch.manual_seed(0)
    generator = nn.Sequential(
        nn.Linear(8, 64, bias=False), nn.BatchNorm1d(64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2)
    )
    critic = nn.Sequential(nn.Linear(2, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 1))
    games = [Game(generator, critic, player) for player in ("critic", "generator")]
    data = [ring(125) for _ in range(steps)]

    adam: dict[str, Any] = {"optimizer": "adam", "beta1": 0.5}
    devices: dict[str, Any] = {"devices": "cpu:0,cpu:1,cpu:2", "split": "1,0,3"}
    judge = lockstep.compile(games[0], data[0], group="generator:frozen", lr=2e-3, **adam, **devices)
    forger = lockstep.compile(games[1], data[0], group="critic:frozen", lr=5e-4, **adam, share=judge)
    losses = [trainer.step(batch) for batch in data for trainer in (judge, forger)]

    eager = [
        (game, torch.optim.Adam(getattr(game, game.player).parameters(), lr, (0.5, 0.999)))
        for game, lr in zip(copy.deepcopy(games), (2e-3, 5e-4), strict=True)
    ]
    theirs = [eager_step(game, optimizer, batch) for batch in data[:compared] for game, optimizer in eager]
    gap = report(f"both players' first {compared} steps", losses[: len(theirs)], theirs)

    games[1].load_state_dict(forger.state_dict())
    radii = generator.eval()(torch.randn(2000, 8)).detach().norm(dim=1)
    print(f"generated points lie {radii.mean():.2f} +- {radii.std():.2f} from the centre, and real ones 2.00 +- 0.05")
    return {"gap": gap, "radius": float(radii.mean())}


if __name__ == "__main__":
    run(steps=3000, compared=100)
