"""The store of a trainer that has an optimiser object. The user's tensors are the trained ones.

The first device works on a tensor's own memory where it can: the tensor is *lent*. Otherwise, as for a divided state or
for a CPU's tensor on a GPU, the tensor is a mirror, which is filled when it is next used.

Whenever a second copy exists, on another device or in a mirror, the tensor is *held* between steps (see _held.py). One
that the user has used since the last step may have been written to, and goes to all the devices before the next. While
another tensor shares its memory, uses cannot be seen, so it is then copied at every step.
"""

import collections
import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from lockstep._aliases import memory_of
from lockstep._dlpack import in_place, settle
from lockstep._errors import Error
from lockstep._held import hold, is_held, release
from lockstep._native import Client, Plan, State, StateRef
from lockstep._state_store import StateStore


@dataclasses.dataclass(eq=False)
class _Binding:
    number: int  # the same in every process
    tensor: Tensor
    state: StateRef
    divided: bool
    lent: bool
    stale: bool = False  # a mirror that lacks the state's latest value
    put_aside: Tensor | None = None  # a stale mirror's memory

    def __post_init__(self) -> None:
        self.type = self.tensor.shape, self.tensor.dtype
        self.note_memory()

    def note_memory(self) -> None:
        self.address = self.tensor.data_ptr()
        # A plan may work on it even after the tensor has let go of it.
        self.storage = self.tensor.untyped_storage() if self.lent else None

    def go_stale(self) -> None:
        """A few constructors, such as torch.tensor, read a held tensor unseen. They must not get old values."""
        self.stale = True
        if self.put_aside is None and self.type[1].is_floating_point and is_held(self.tensor):
            with self._unseen():
                self.put_aside = self.tensor.data
                self.tensor.data = self.put_aside.new_full((), math.nan).expand_as(self.put_aside)

    def fill(self, value: Tensor) -> None:
        with self._unseen():
            if self.put_aside is not None:
                self.tensor.data, self.put_aside = self.put_aside, None
            self.tensor.data.copy_(torch.view_as_complex(value) if self.type[1].is_complex else value)
        self.stale = False

    @contextlib.contextmanager
    def _unseen(self) -> Iterator[None]:
        with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(self.tensor.is_inference()):
            yield


def _can_lend(tensor: Tensor) -> bool:
    return (
        bool(memory_of(tensor))
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and not tensor.is_quantized
        and not tensor.is_complex()
    )


_stores: "weakref.WeakSet[LiveStore]" = weakref.WeakSet()


def release_everything() -> None:
    """Before a trace, in which no tensor could be filled."""
    for store in list(_stores):
        store.release_all()


class LiveStore(StateStore):
    def __init__(self, target: str, client: Client) -> None:
        super().__init__(target, client)
        self._bindings: list[_Binding] = []
        self._by_tensor: dict[int, _Binding] = {}
        self._used: set[_Binding] = set()  # of those that need holding, the ones that are not held
        self._index()
        _stores.add(self)

    def _index(self) -> None:
        self._alone = (
            [x for x in self._by_tensor.values() if x.lent and self.client.copies == 1] if self._by_tensor else []
        )
        self._tensors, self._addresses = [x.tensor for x in self._alone], [x.address for x in self._alone]
        self._steps: dict[Plan, tuple[list[_Binding], list[Tensor]]] = {}
        self._indexed = True

    def _offer(self, tensors: Mapping[str, Tensor]) -> dict[str, object]:
        settle(tensors.values())
        return {name: in_place(tensor) for name, tensor in tensors.items() if _can_lend(tensor)}

    def _adopt(self, tensor: Tensor, state: State, blank: bool) -> None:
        binding = self._by_tensor[id(tensor)] = _Binding(
            len(self._bindings), tensor, self.state_of(tensor), state.divided, state.lent
        )
        self._bindings.append(binding)
        self._indexed = False
        if not state.lent or self.client.copies > 1:
            self._used.add(binding)
            if blank:
                self._hold(binding)

    def has_news(self) -> bool:
        return not self._indexed

    def flush(self) -> None:
        if not self._indexed:
            self._index()
        if list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            for binding in self._alone:
                self._follow(binding)
            self._index()
        if self._used or self.client.job.processes > 1:
            self._send_used()
        if self.target == "cuda":
            settle(x.tensor for x in self._by_tensor.values() if x.lent)

    def _send_used(self) -> None:
        for binding in sorted(self._used, key=lambda x: x.number):
            release(binding.tensor)  # Another trainer may hold it.
            self._follow(binding)
        users = self._users()
        used = {x.number: self._is_shared(x, users) for x in self._used}
        if self.client.job.processes > 1:
            everywhere = self.client.share("see which tensors were used", list(used.items()))
            used = {}
            for number, shared in (entry for entries in everywhere for entry in entries):
                used[number] = used.get(number, False) or shared
        by_plan: dict[Plan, dict[str, Tensor]] = collections.defaultdict(dict)
        bindings = [self._bindings[number] for number in sorted(used)]
        for binding in bindings:
            release(binding.tensor)
            by_plan[binding.state[0]][binding.state[1]] = binding.tensor
        for plan, tensors in by_plan.items():
            self.client.write(plan, list(tensors), tensors)
        for binding in bindings:
            if not used[binding.number]:
                self._hold(binding)
            if not binding.lent and self.client.job.processes > 1:
                binding.go_stale()
        self._settle()

    def _users(self) -> collections.Counter[int]:
        """How many of the bound tensors lie on each storage."""
        with torch._C.DisableTorchFunctionSubclass():
            return collections.Counter(x.tensor.untyped_storage()._cdata for x in self._by_tensor.values())

    @staticmethod
    def _is_shared(binding: _Binding, users: Mapping[int, int]) -> bool:
        storage = binding.tensor.untyped_storage()
        # The storage's Python object is a user too.
        return bool(torch._C._storage_Use_Count(storage._cdata) > users[storage._cdata] + 1)

    def _follow(self, binding: _Binding) -> None:
        """The tensor may have been given other memory, as by `p.data = ...` or `model.to(...)`."""
        tensor = binding.tensor
        if (tensor.shape, tensor.dtype) != binding.type:
            self.forget(tensor)
        elif binding.lent and tensor.data_ptr() != binding.address:
            if _can_lend(tensor) and self.client.move(binding.state, in_place(tensor)):
                binding.note_memory()
            else:
                self.forget(tensor)

    def _hold(self, binding: _Binding) -> None:
        release(binding.tensor)
        hold(binding.tensor, functools.partial(self._on_release, binding))
        self._used.discard(binding)

    def _on_release(self, binding: _Binding) -> None:
        if binding.stale and binding.divided and self.client.job.processes > 1:
            raise Error(
                f"'{binding.state[1]}' is divided among the processes; call trainer.sync() in all of them before "
                "using it"
            )
        self._fill(binding)
        self._used.add(binding)

    def _fill(self, binding: _Binding) -> None:
        if binding.stale:
            (value,) = self.client.read(binding.state[0], [binding.state[1]])
            binding.fill(value)

    def _settle(self) -> None:
        """Fills the mirrors whose next use could not be seen."""
        for binding in sorted((x for x in self._used if x.stale), key=lambda x: x.number):
            self._fill(binding)

    def _after_step(self, plan: Plan) -> None:
        if plan not in self._steps:
            written = [self._by_tensor[key] for key in self._written[plan] if key in self._by_tensor]
            self._steps[plan] = [x for x in written if not x.lent], [x.tensor for x in written]
        mirrors, tensors = self._steps[plan]
        torch.autograd.graph.increment_version(tensors)
        for binding in mirrors:
            binding.go_stale()
        if self._used:
            self._settle()

    def was_set(self, tensors: Iterable[Tensor]) -> None:
        bindings = [self._by_tensor[id(tensor)] for tensor in tensors]
        super().was_set(x.tensor for x in bindings)
        for binding in (x for x in bindings if not x.lent):
            binding.go_stale()
        self._settle()

    def sync(self, tensors: Iterable[Tensor] | None = None) -> None:
        """Of these tensors alone, if some are given."""
        for binding in (
            self._by_tensor.values() if tensors is None else [self._by_tensor[id(x)] for x in tensors if self.has(x)]
        ):
            self._fill(binding)

    def release_all(self) -> None:
        """As far as this process can alone."""
        for binding in list(self._by_tensor.values()):
            with contextlib.suppress(Error):
                release(binding.tensor)

    def forget(self, tensor: Tensor) -> None:
        binding = self._by_tensor.pop(id(tensor))
        self._fill(binding)
        release(tensor)
        self._used.discard(binding)
        self._indexed = False
        super().forget(tensor)

    def replace(self, old: Tensor, new: Tensor) -> bool:
        binding = self._by_tensor[id(old)]
        release(new)
        if self.has(new) or (binding.lent and not (_can_lend(new) and self.client.move(binding.state, in_place(new)))):
            return False
        self._fill(binding)
        release(old)
        self._by_tensor[id(new)] = self._by_tensor.pop(id(old))
        self._states[id(new)] = new, self._states.pop(id(old))[1]
        for written in self._written.values():
            written[:] = [id(new) if key == id(old) else key for key in written] if id(old) in written else written
        if id(old) in self.changed:
            self.changed.add(id(new))
        binding.tensor = new
        binding.note_memory()
        self._indexed = False
        return True
