"""lockstep.compile, and the trainer that it returns."""

import difflib
import math
import os
import weakref
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lockstep._axes import Dynamic, listed_axes
from lockstep._batches import Batch, Forward, Loss
from lockstep._checkpoints import Checkpoints
from lockstep._compiler import Compiler
from lockstep._copies import CopyingStore
from lockstep._errors import Error, UnknownAttributeError
from lockstep._graph import Graph, Purpose
from lockstep._graphs import Graphs
from lockstep._live import LiveStore
from lockstep._loader import AVERAGE, HAS_AVERAGE, Loader
from lockstep._native import Client
from lockstep._optim.binding import OptimizerBinding
from lockstep._optim.update import needs_closure
from lockstep._recipe import Mesh, Recipe
from lockstep._recipe_states import RecipeStates
from lockstep._request import current_autocast
from lockstep._state_store import StateStore
from lockstep._stepper import Stepper
from lockstep._tensor_mode import registered_tensors, weight_names
from lockstep._variation import Variation


class Trainer:
    """A model's training step, on its devices. `lockstep.compile` makes one.

    Attributes:
        metrics: the last step's scalar outputs by name, with `grad_norm` and `lr`.
        outputs: what the model returned in the last step, if `lockstep.compile` was asked for that.
    """

    def __init__(
        self,
        forward: Forward,
        example: Batch,
        compiler: Compiler,
        store: StateStore,
        dynamic: Dynamic,
        seed: int | None = None,
        own_batches: bool = False,
        outputs: bool | Collection[str] = False,
    ) -> None:
        self.metrics: dict[str, float] = {}
        self.outputs: Any = None
        self._model, self._store, self._recipe, self._optimizer = (
            forward.model,
            store,
            compiler.recipe,
            compiler.optimizer,
        )
        self._keeps_outputs = bool(outputs)
        self._loader = Loader(store, self._optimizer, torch.initial_seed() if seed is None else seed)
        variation = Variation(dynamic, self._recipe.batch_axes, self._recipe.ragged)
        variation.expect_named(forward.leaves(example))
        listed_axes(self._recipe.context_axes, forward.leaves(example), "context_axis")
        self._graphs = Graphs(compiler, self._loader, variation, outputs)
        self._states = RecipeStates(self._loader, self._recipe.globs())
        self._stepper = Stepper(
            forward, self._graphs, self._loader, self._optimizer, self._states, own_batches, seed is None
        )
        self._checkpoints = Checkpoints(self._loader, self._optimizer, self._states)
        self._averages: dict[str, Tensor] | None = None  # as evaluation last read them
        self._example = self._stepper.feed([forward.map_tensors(example, Tensor.detach)])
        self._graph = self._graphs.find(self._example, Purpose(autocast=current_autocast()))
        self._stepper.send(self._graph, self._example)
        if isinstance(store, LiveStore):  # The model's tensors must not keep the devices' memory alive.
            weakref.finalize(self, store.release_all).atexit = False  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name in ("lr", "metrics", "outputs") or (name.startswith("_") and name not in vars(Trainer))):
            near = difflib.get_close_matches(name, ["lr", "learning_rate"], cutoff=0.5)
            hint = "did you mean `lr`?" if near else "only `lr` can be, and the rest is fixed by lockstep.compile"
            raise UnknownAttributeError(f"a trainer has no attribute `{name}` that can be set; {hint}")
        super().__setattr__(name, value)

    def step(self, batch: Batch, *more: Batch, next_batch: Batch | None = None) -> float:
        """Makes one update and returns its loss. If it fails, nothing has changed.

        Several batches give the update that their union would, in the memory of one. GPUs receive `next_batch`, the
        batch of the next call, while they work on this one.
        """
        batches = batch, *more
        update = self._graph.update
        if self._optimizer and update and update.update.refusal and needs_closure(self._optimizer.optimizer):
            losses: list[float] = []
            self._optimizer.step_in_pytorch(lambda: losses.append(self._step(batches)) or torch.tensor(losses[-1]))  # type: ignore[func-returns-value]
            return losses[0]
        loss = self._step(batches, next_batch)
        if self._optimizer and (update := self._graph.update) and update.update.refusal:
            overflowed = "loss_scale" in self.metrics and not math.isfinite(self.metrics["grad_norm"])
            self._optimizer.step_in_pytorch(skip=overflowed)
        return loss

    def _step(self, batches: Sequence[Batch], next_batch: Batch | None = None) -> float:
        graph, values = self._stepper.train(batches, next_batch)
        self._graph, self._averages = graph, None
        self.metrics = {name: x.item() for name, x in zip(graph.plan.outputs, values, strict=True) if not x.dim()}
        if self._keeps_outputs:
            self.outputs = graph.interface.rebuild(values)
        if self._optimizer and graph.update and graph.update.update.refusal:
            if (rate := self._optimizer.rates()[0]) is not None:
                self.metrics.setdefault("lr", float(rate))
            self._optimizer.give_gradients(graph.update, graph.plan, self._store)
        return float(values[0])

    def evaluate(self, batch: Batch, *, ema: bool = False) -> Any:
        """What the model returns after `model.eval()`, with the weights as they are now, or with their averages.

        The first call compiles a plan. So does the first with other inputs, such as a batch without labels.
        """
        if ema and self._averages is None:
            self._averages = self._read_averages()
        graph, values = self._stepper.evaluate(batch, self._averages if ema else None)
        return graph.interface.rebuild(values)

    def sync(self) -> None:
        """Brings the model's and the optimizer's tensors up to date. In a job, every process must call it.

        Only tensors that are divided among processes need this, or that go to a constructor such as nn.Parameter.
        """
        if not isinstance(self._store, LiveStore):
            raise Error(
                "with a recipe's optimizer the model stays as it is; use model.load_state_dict(trainer.state_dict())"
            )
        self._store.sync()
        self._store.release_all()

    @property
    def lr(self) -> float:
        """The learning rate before the recipe's schedule: the recipe's own, or that of the optimizer's first group."""
        if self._optimizer:
            return float(self._optimizer.rates()[0])
        return self._states.set_by_hand.get("optimizer.lr", float(self._graph.plan.recipe["lr"]))

    @lr.setter
    def lr(self, value: float) -> None:
        self._expect_recipe()
        self._states.set_rate(value)

    def set_group_lr(self, match: str, lr: float) -> None:
        """Sets the rate of the recipe's group with this glob, which must have an `lr` of its own."""
        self._expect_recipe()
        self._states.set_rate(lr, match)

    def state_dict(self, *, ema: bool = False) -> dict[str, Tensor]:
        """A copy of the weights or of their averages, as `model.load_state_dict` takes it."""
        weights = self._weights()
        if isinstance(self._store, LiveStore):
            self._store.sync(weights.values())
        values = {id(x): self._read(x) for x in {id(x): x for x in weights.values()}.values()}
        values |= {id(weights[name]): x for name, x in self._read_averages().items() if name in weights} if ema else {}
        return {name: values[id(x)] for name, x in weights.items()}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Sets all the weights, or on an error none. One name is enough for a tied weight."""
        plan, weights = self._current().plan, self._weights()
        if unknown := state_dict.keys() - weights.keys():
            raise Error(
                f"the model has no {', '.join(sorted(unknown)[:5])}; its names are such as "
                f"{', '.join(list(weights)[:2])}"
            )
        self._store.client.write(
            plan, [x.names[0] for x in plan.states if x.is_weight and x.names[0] in weights], state_dict
        )
        self._store.was_set(weights.values())
        self._averages = None

    def save(self, path: str | os.PathLike[str], *, frozen: bool = True) -> None:
        """Writes or replaces a checkpoint: a folder with the weights, the optimizer's state and the step.

        With `frozen=False` it leaves out the parameters that have not trained, and loads only where they are the same.
        """
        self._checkpoints.save(self._current(), path, frozen)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Goes on from a checkpoint, which any devices may have written. Rates that were set by hand come back."""
        graph = self._current()
        self._checkpoints.load(graph, path)
        self._stepper.take_back_variables(graph)
        self._averages = None

    @property
    def steps(self) -> int:
        """How many steps have been taken, those before a checkpoint included."""
        plan = self._graph.plan
        return int(self._store.client.read(plan, plan.of_kind("Step")[0].names)[0])

    @property
    def plan(self) -> Path:
        """The cached plan of the last step, for `lockstep inspect`. It holds no weights."""
        return self._graph.plan.path

    @property
    def process(self) -> int:
        """This process's number in its job, from 0."""
        return self._store.client.job.process

    @property
    def processes(self) -> int:
        return self._store.client.job.processes

    def _expect_recipe(self) -> None:
        if self._optimizer:
            raise Error("this trainer reads its rates from the optimizer; set optimizer.param_groups[n]['lr']")

    def _weights(self) -> dict[str, Tensor]:
        names = weight_names(self._model)
        return {name: tensor for name, tensor in registered_tensors(self._model).items() if name in names}

    def _read(self, tensor: Tensor) -> Tensor:
        if isinstance(self._store, LiveStore) or not self._store.has(tensor):
            return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        plan, name = self._store.state_of(tensor)
        return self._store.client.read(plan, [name])[0]

    def _read_averages(self) -> dict[str, Tensor]:
        """Of the weights that have changed, in their own types."""
        if "ema" not in self._recipe.keys:
            raise Error("this trainer keeps no average of the weights; give lockstep.compile an `ema`, such as 0.999")

        def read(name: str) -> Tensor:
            own = self._loader.own
            return self._store.client.read(own[name][0], [name])[0] if name in own else self._loader.waiting[name]

        weights = self._weights()
        names = [name for name in self._loader.averaged() if name in weights and read(HAS_AVERAGE + name)]
        return {name: read(AVERAGE + name).to(weights[name].dtype) for name in names}

    def _current(self) -> Graph:
        """A graph whose states are those of the model and of the optimizer as they are now."""
        store, graph, optimizer = self._store, self._graph, self._optimizer
        if isinstance(store, CopyingStore):
            store.stray_writes()  # The trainer's weights are about to be saved, or replaced.
        else:
            store.flush()
        if optimizer and graph.update:
            optimizer.refresh()
        stale = graph.epoch != store.epoch or not all(map(store.has, self._weights().values()))
        if stale or (optimizer and graph.update and optimizer.obstacle(graph.update)):
            graph = self._graph = self._graphs.find(self._example, Purpose(autocast=graph.purpose.autocast))
        elif optimizer and graph.update:
            optimizer.bind(graph.update, store)
            store.flush()
        self._stepper.send_settings(graph)
        return graph


def _joined(items: str | Sequence[object] | None) -> str:
    return items if isinstance(items, str) else ",".join(map(str, items or ()))


def open_store(
    keys: Recipe,
    kind: type[StateStore],
    devices: str | Sequence[str | torch.device] | None = None,
    split: str | Sequence[int] | None = None,
    share: Trainer | None = None,
    seed: int | None = None,
    memory_limit: int | str | None = None,
    timeout: float | None = None,
) -> StateStore:
    """Checks `compile`'s options, and tells the recipe about the devices."""
    if seed is not None and not (isinstance(seed, int) and 0 <= seed < 2**63):
        raise Error(f"seed must be a whole number from 0 to 2**63 - 1, not {seed!r}")
    if timeout is not None and not 0 < timeout < 1e9:
        raise Error(f"timeout must be a positive number of seconds, not {timeout!r}")
    if share is None:
        target = keys.keys.get("target", "cuda" if "cuda" in _joined(devices) else "cpu")
        limit = "" if memory_limit is None else str(memory_limit)
        store = kind(target, Client(_joined(devices), _joined(split), limit, timeout))
        if keys.leaves_mesh_open:
            if split is not None:
                raise Error("split has one share for each replica, so it needs a mesh with sizes, and not 'auto'")
            ranks = sum(store.client.share("count the devices", _joined(devices).count(",") + 1))
            keys.flags = ["--ranks", str(ranks), *(["--memory-limit", limit] if limit else [])]
    elif (devices, split, memory_limit) != (None, None, None):
        raise Error("with `share`, the devices, the split and the memory limit are those of the other trainer")
    elif not isinstance(share._store, kind):
        raise Error("with `share`, both trainers need a torch.optim.Optimizer, or neither")
    else:
        store = share._store
        keys.share_mesh(share._recipe)
    keys.keys.setdefault("target", store.target)
    return store


def compile(
    model: nn.Module,
    example: Batch,
    *,
    optimizer: Optimizer | str | None = None,
    loss: Loss | None = None,
    outputs: bool | str | Collection[str] = False,
    dynamic: Dynamic | None = None,
    devices: str | Sequence[str | torch.device] | None = None,
    split: str | Sequence[int] | None = None,
    mesh: Mesh | None = None,
    share: Trainer | None = None,
    seed: int | None = None,
    own_batches: bool = False,
    memory_limit: int | str | None = None,
    timeout: float | None = None,
    self_check: bool = True,
    **recipe: Any,
) -> Trainer:
    """Compiles a model's training step, and loads it on the devices.

    Args:
        model: without `loss`, its forward takes a batch and returns the loss first.
        example: a batch: a tensor, a list of forward's arguments, a dict of them, or an object that holds tensors.
        optimizer: a torch.optim.Optimizer, which then trains the model itself; or a recipe's, such as "adamw".
        loss: `loss(model, batch)`, for a model that does not compute its own.
        outputs: whether `trainer.outputs` has all that a step computed, or the names of the entries that it has.
        dynamic: a hint that saves compiling again: the axes that vary besides the batch's, such as {"tokens": 1}.
        devices: such as "cuda:0,cuda:1" or ["cpu:0", "cpu:1"]. By default, one, or as many as the mesh takes.
        split: each replica's share of a batch, such as [1, 3]. By default they are equal.
        mesh: how many devices divide one replica of the model, such as {"tensor": 2, "pipeline": 2}; or "auto".
        share: a trainer whose devices this one uses, and with it the tensors that both models hold.
        seed: of dropout and the model's other random numbers. By default it follows `torch.manual_seed`.
        own_batches: in a job of several processes, each process brings its own rows, rather than the whole batch.
        memory_limit: for tensors on each device, in bytes or such as "40GB".
        timeout: the seconds that one process or GPU waits for another. By default, as for `lockstep run`.
        self_check: whether to run copies of the model and of its graph side by side, and refuse a difference.
        **recipe: any keys of a recipe, such as clip_norm=1, ema=0.999, zero=2, context_axis={"tokens": 1}.
    """
    live = isinstance(optimizer, Optimizer)
    if not (live or optimizer is None or isinstance(optimizer, str)):
        raise Error(f"optimizer must be a torch.optim.Optimizer or a name such as 'adamw', not {optimizer!r:.60}")
    forward, keys = Forward(model, loss), Recipe(recipe | {"optimizer": "traced" if live else optimizer, "mesh": mesh})
    store = open_store(keys, LiveStore if live else CopyingStore, devices, split, share, seed, memory_limit, timeout)
    compiler = Compiler(keys, self_check, OptimizerBinding(optimizer) if isinstance(optimizer, Optimizer) else None)
    return Trainer(
        forward,
        example,
        compiler,
        store,
        dynamic or {},
        seed,
        own_batches,
        [outputs] if isinstance(outputs, str) else outputs,
    )
