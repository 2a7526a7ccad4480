"""Runs the command lines, Python snippets and recipes of every page but the tutorial, in order.

Each page starts in a fresh folder, which holds the files and variables that its examples take for granted.
"""

import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lockstep
from tests import harness
from tests.docs.pages import PAGES, TUTORIAL

VOCABULARY = 11


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY))

    def forward(self, tokens, labels=None):
        logits = self.net(tokens).transpose(1, 2)
        return logits if labels is None else F.cross_entropy(logits, labels)


class Player(nn.Module):
    """One of a GAN's two losses."""

    def __init__(self, generator, critic, sign):
        super().__init__()
        self.generator, self.critic, self.sign = generator, critic, sign

    def forward(self, noise):
        return F.softplus(self.sign * self.critic(self.generator(noise))).mean()


class Detector(nn.Module):
    """Has the inputs that the example of a recipe names."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 3)

    def forward(self, anchors, frames):
        return (self.head(frames) - anchors).square().mean()


def text(rows, length):
    return {name: torch.randint(VOCABULARY, (rows, length)) for name in ("tokens", "labels")}


def variables():
    players = nn.Linear(2, 2), nn.Linear(2, 1)
    return {
        "lockstep": lockstep,
        "torch": torch,
        "F": F,
        "model": LanguageModel(),
        "loader": DataLoader(list(zip(*text(10, 5).values(), strict=True)), batch_size=4),
        "batches": [text(4, 5), text(3, 7)],
        "batch": torch.randn(4, 2),
        "critic_loss": Player(*players, sign=1),
        "generator_loss": Player(*players, sign=-1),
    }


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    lockstep.export(LanguageModel(), text(4, 5), folder / "model.pt2", dynamic={"tokens": 1, "labels": 1})
    for name in "model.plan", "train.plan":
        harness.lockstep("compile", folder / "model.pt2", "-o", folder / name)
    np.savez(folder / "train.npz", **text(300, 5))
    for rank in range(4):
        (folder / f"shards/{rank}").mkdir(parents=True)
        np.savez(folder / f"shards/{rank}/0.npz", **text(2, 3 + rank))
    return folder


def runnable(block):
    """Synopses and commands for GPUs are left to test_flags.py."""
    return [line for line in block.commands() if "[" not in line and "cuda" not in line]


def has_examples(page):
    return any(block.language in ("python", "toml") or runnable(block) for block in page.blocks)


WITH_EXAMPLES = [page for page in PAGES.values() if page is not TUTORIAL and has_examples(page)]


def test_the_examples_are_found():
    expected = "README", "checkpoints", "guards", "ir", "memory", "mpi", "optimizers", "python", "recipes"
    assert {page.path.stem for page in WITH_EXAMPLES} >= set(expected)


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=repr)
def test_examples_run(page, files, shell, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for block in page.blocks:
        if block.language == "python":
            exec(compile(block.text, block.place, "exec"), variables())
        elif block.language == "mlir" and block.text.startswith("ls.program"):
            (tmp_path / "model.mlir").write_text(block.text)
        elif block.language == "toml":
            (tmp_path / "recipe.toml").write_text(block.text)
            example = torch.randn(3), torch.randn(2, 4, 3)
            lockstep.export(Detector(), example, "detector.pt2", batch_axis={"anchors": None, "frames": 1})
            harness.lockstep("compile", "detector.pt2", "-o", "detector.plan", "--config", "recipe.toml")
        for line in runnable(block):
            done = shell(line)
            assert done.returncode == 0, f"{block.place}: {line}\n{done.stdout}"
        # Each block is an example of its own, and a run refuses the results of an earlier one.
        shutil.rmtree(tmp_path / "trained", ignore_errors=True)
