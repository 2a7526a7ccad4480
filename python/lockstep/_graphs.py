"""Finds the graph for a step, and compiles one if none will do.

A graph assumes all that it was not told to leave open. When a step breaks an assumption, the next graph leaves that
thing open if it can: an axis becomes free, and a number becomes a variable. What cannot be left open, such as a
module's mode or the side of a branch, has a graph for each of its values.
"""

import contextlib
import dataclasses
import functools
import re
import warnings
from collections.abc import Collection

from torch import Tensor

from lockstep._archive import Variant
from lockstep._assumptions import Difference
from lockstep._batches import name_of
from lockstep._capture import expect_evaluable
from lockstep._compiler import Compiler
from lockstep._errors import Error, FixedSizeError
from lockstep._feed import Feed
from lockstep._graph import Fit, Graph, Purpose, broken_guards
from lockstep._loader import Loader
from lockstep._request import Request
from lockstep._trace import Trace, trace
from lockstep._value_guards import Branch
from lockstep._variation import Variation

# A trainer says why it has compiled so many graphs, and again at each doubling.
_MANY_GRAPHS = 8
# What is said of a model that takes only the inputs of a batch, and returns predictions.
_LACKS_LOSS = r"not a scalar loss|must be Tensor, not (tuple|list|dict)|'(tuple|list|dict)' object has no attribute"


class Graphs:
    """`outputs` has the names of those that a step keeps, or is true for all."""

    def __init__(
        self, compiler: Compiler, loader: Loader, variation: Variation, outputs: bool | Collection[str]
    ) -> None:
        self.variation = variation
        self._compiler, self._loader, self._store, self._outputs = compiler, loader, loader.store, outputs
        self._graphs: list[Graph] = []  # the last used first
        self._compiled = 0
        self._loops: set[str] = set()  # those of Python that the user has been told of
        self._lost: set[str] = set()  # what training assigns, and no plan keeps

    def find(self, feed: Feed, purpose: Purpose, forced: tuple[Branch, ...] = ()) -> Graph:
        """One whose first branches on values go as `forced` says."""
        optimizer = self._compiler.optimizer
        if optimizer and self._graphs:
            optimizer.refresh()
        while True:
            self._store.flush()
            graph = self._choose(feed, purpose, forced)
            if optimizer and graph.update:
                optimizer.bind(graph.update, self._store)
            if self._store.has_news():
                self._store.flush()
            if graph.epoch == self._store.epoch:
                break
        if graph is not self._graphs[0]:
            self._graphs.insert(0, self._graphs.pop(self._graphs.index(graph)))
        return graph

    def _choose(self, feed: Feed, purpose: Purpose, forced: tuple[Branch, ...]) -> Graph:
        near: dict[Fit, Graph] = {}
        for graph in self._graphs:
            if graph.purpose != purpose or graph.epoch != self._store.epoch or graph.branches[: len(forced)] != forced:
                continue
            if (
                not graph.takes_leaves(feed)
                or (fit := graph.fit(feed, self._store.client)) is Fit.NO
                or self._obstacle(graph)
            ):
                continue
            if fit is Fit.YES:
                return graph
            if graph.general:
                near.setdefault(fit, graph)
        try:
            return self._add(feed, purpose, forced, near)
        except Error:
            if Fit.DOUBTFUL not in near:
                raise
            near[Fit.DOUBTFUL].verdicts[feed.key] = Fit.YES
            return near[Fit.DOUBTFUL]

    def _obstacle(self, graph: Graph) -> str | None:
        """What has changed in the model or in the optimiser."""
        differences = list(graph.assumptions.changes())
        if differences and not all(self._can_follow(graph, x) for x in differences):
            return next(x.text for x in differences if not self._can_follow(graph, x))
        for difference in differences:
            if not self._store.replace(difference.old, difference.new):
                return difference.text
            for other in self._graphs:
                other.assumptions.substitute(difference.old, difference.new)
        return self._compiler.optimizer.obstacle(graph.update) if self._compiler.optimizer and graph.update else None

    def _can_follow(self, graph: Graph, difference: Difference) -> bool:
        """Whether a buffer or a tensor attribute has been replaced by one that its state can stand for."""
        old, new = difference.old, difference.new
        return (
            isinstance(old, Tensor)
            and isinstance(new, Tensor)
            and (old.shape, old.dtype, old.requires_grad, new.requires_grad) == (new.shape, new.dtype, False, False)
            and self._store.has(old)
            and not self._store.has(new)
            and not graph.assumptions.has_in_sight(old)
            and graph.assumptions.holders(old) == 1
        )

    # ---- New graphs

    def _add(self, feed: Feed, purpose: Purpose, forced: tuple[Branch, ...], near: dict[Fit, Graph]) -> Graph:
        alike = [x for x in self._graphs if x.purpose.evaluating == purpose.evaluating]
        last = next((x for x in alike if x.interface.changed(feed.leaves[0]) is not None), alike[0] if alike else None)
        shaped = self.variation.with_shapes(feed)
        differences = list(last.assumptions.changes()) if last else []
        leaves = feed.leaves[0]
        constants = (
            last.interface.constants if last else {place: x for place, x in leaves.items() if not isinstance(x, Tensor)}
        )
        ambitious = shaped.with_values(differences, constants, feed)
        reason = self._reason(feed, forced, last, near)
        self._store.sync()
        # Where a general graph is there and does not serve, tracing it again would give the same.
        specialise = bool(near) and any(broken_guards(x.sizes, x.rows, feed) for x in near.values())
        try:
            try:
                graph = self._build(ambitious, feed, purpose, forced, specialise)
            except Error:
                plain = ambitious.without_values_since(shaped)
                if plain.needed == shaped.needed:
                    raise
                graph = self._build(plain, feed, purpose, forced, specialise)
        except Error as error:
            if last is None and feed.forward.loss is None and re.search(_LACKS_LOSS, str(error)):
                said = str(error).partition("\nnote: forward must return")[0]
                raise type(error)(
                    f"{said}\nnote: if the loss is computed outside the model, pass loss=lambda model, batch: ..."
                ) from error
            if last is None or (last.purpose != purpose and not reason):
                raise
            raise type(error)(f"this step needs another plan, since {reason}, and that fails:\n{error}") from error
        self._graphs.insert(0, graph)
        self._compiled += 1
        if self._compiled >= _MANY_GRAPHS and self._compiled.bit_count() == 1:
            warnings.warn(
                f"this trainer keeps compiling: it has {self._compiled} graphs, the last because {reason}", stacklevel=2
            )
        return graph

    def _reason(self, feed: Feed, forced: tuple[Branch, ...], last: Graph | None, near: dict[Fit, Graph]) -> str:
        if forced:
            return f"the branch on a tensor's value at {forced[-1].place} has found {forced[-1].value}"
        for guard in (guard for graph in near.values() for guard in broken_guards(graph.sizes, graph.rows, feed) or ()):
            return (
                f"the batch takes the other side of a branch on a size{guard.file and f' at {guard.file}:{guard.line}'}"
            )
        if last is None:
            return ""
        if (changed := last.interface.changed(feed.leaves[0])) is None:
            now, then = (", ".join(map(name_of, places)) for places in (feed.leaves[0], last.interface.places))
            return f"the batch has {now}, where an earlier one had {then}"
        for place in changed:
            old, new = last.interface.constants[place], feed.leaves[0][place]
            return f"the batch's '{name_of(place)}' was {old!r:.60} and is now {new!r:.60}"
        if obstacle := self._obstacle(last):
            return obstacle
        if last.epoch != self._store.epoch:
            return "a tensor of the model has another shape, type or layout"
        if last.fit(feed, self._store.client) is not Fit.YES:
            return "the batch has " + ", ".join(
                f"'{name_of(place)}' {list(shape)}" for place, shape in feed.parts[0].items()
            )
        return ""

    def _build(
        self, variation: Variation, feed: Feed, purpose: Purpose, forced: tuple[Branch, ...], specialise: bool
    ) -> Graph:
        leaves, optimizer = feed.leaves[0], self._compiler.optimizer
        rows, ragged = variation.rows(leaves), variation.ragged_axes(leaves, several=len(feed.parts) > 1)
        named = None if isinstance(self._outputs, bool) or purpose.evaluating else self._outputs
        request = Request(
            feed.forward,
            feed.example(rows),
            rows,
            variation.free_axes(leaves),
            purpose.evaluating,
            specialise,
            purpose.autocast,
            named,
            optimizer.parameters() if optimizer else None,
            variation.variables,
            variation.unreadable,
            variation.hidden,
            forced,
            rows_apart=bool(ragged) or purpose.accumulating,
        )
        traced = self._capture(request, feed)
        if traced.python_loop and traced.python_loop not in self._loops:
            self._loops.add(traced.python_loop)
            warnings.warn(
                f"{traced.python_loop}: this Python loop is unrolled, so each length compiles a plan of its own; "
                "lockstep.scan would need one plan for all",
                stacklevel=2,
            )
        if purpose.evaluating:
            expect_evaluable(self._lost, traced)
        self._lost |= set() if purpose.evaluating else traced.assignments.lost()
        averaged = () if purpose.evaluating else self._loader.averaged()
        variant = Variant(bool(self._outputs), averaged, 0 if purpose.accumulating else None)
        divisions_with = functools.partial(self._loader.divisions, traced, purpose)
        path, update = self._compiler.first_plan(traced, ragged, variant, divisions_with)
        # The rounds of a step get just what its first plan got, so that they divide their totals alike.
        divisions = divisions_with(update)
        plans = self._loader.load(
            traced,
            purpose,
            update,
            path,
            lambda round: self._compiler.plan_for(traced, update, ragged, variant._replace(round=round), divisions),
        )
        self._compiler.note_loaded(plans)
        self.variation = dataclasses.replace(variation, variables=traced.request.variables)
        graph = Graph(traced, purpose, ragged, plans, update, self._store.epoch)
        if optimizer and update:
            optimizer.obstacle(update)
        if self._graphs and graph.fit(feed, self._store.client) is Fit.DOUBTFUL:
            graph.verdicts[feed.key] = Fit.YES
        return graph

    def _capture(self, request: Request, feed: Feed) -> Trace:
        """A general graph if there can be one, and if that is right for the batch; only the example need not fit."""
        traced = None
        if not request.specialise:
            with contextlib.suppress(FixedSizeError):
                traced = self._checked(request)
        broken = broken_guards(traced.sizes, request.rows, feed) if traced else None
        if traced and (not self._graphs or (broken is not None and all(x.origin == "op" for x in broken))):
            return traced
        traced = self._checked(dataclasses.replace(request, specialise=True))
        if (broken := broken_guards(traced.sizes, request.rows, feed)) != []:
            raise Error(
                f"{broken[0].place if broken else ''}the batches of this step need different graphs at their sizes; "
                "pad them to one shape"
            )
        return traced

    def _checked(self, request: Request) -> Trace:
        traced, client = trace(request), self._store.client
        if traced.branches and client.job.processes > 1:  # Each process has guessed at the sides.
            first = client.share("agree on the sides of branches", traced.branches)[0]
            forced = tuple(Branch(tuple(site), value, place) for site, value, place in first)
            traced = traced if forced == traced.branches else trace(dataclasses.replace(request, forced=forced))
        return self._compiler.check(traced)
