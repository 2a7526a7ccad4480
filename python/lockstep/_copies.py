"""The store of a trainer that has a recipe's optimiser. It works on copies, and leaves the model as it is."""

from collections.abc import Mapping

from torch import Tensor

from lockstep._errors import Error
from lockstep._native import Client, Plan, State
from lockstep._state_store import StateStore
from lockstep._writes import WriteWatches


class CopyingStore(StateStore):
    def __init__(self, target: str, client: Client) -> None:
        super().__init__(target, client)
        self._watches = WriteWatches()

    def flush(self) -> None:
        for name in self.stray_writes():
            raise Error(
                f"the model's '{name}' was written to after compiling, and differs from the trainer's copy; call "
                "trainer.load_state_dict(model.state_dict()) to go on from the model's weights, or the reverse to keep "
                "the trainer's; with a torch.optim.Optimizer as `optimizer`, the model's tensors are the trained ones"
            )

    def stray_writes(self) -> list[str]:
        """A write is in order if it made the tensor equal its copy, or if the copy can follow it in time."""
        strays = []
        for watch in self._watches.written():
            plan, name = self.state_of(watch.tensor)
            if not watch.tensor.is_meta and self.client.holds((plan, name), watch.tensor):
                watch.accept()
            elif id(watch.tensor) in self.changed or not watch.is_prompt():
                strays.append(name)
            else:
                self.client.write(plan, [name], {name: watch.tensor})
                watch.accept()
        return strays

    def sync(self) -> None:
        """The model's tensors hold no more than their first values."""

    def replace(self, old: Tensor, new: Tensor) -> bool:
        plan, name = self.state_of(old)
        self.client.write(plan, [name], {name: new})
        self._states[id(new)] = new, self._states.pop(id(old))[1]
        if id(old) in self.changed:
            self.changed.add(id(new))
        self._watches.remove(old)
        self._watches.add(new)
        return True

    def _offer(self, tensors: Mapping[str, Tensor]) -> dict[str, object]:
        return {}

    def _adopt(self, tensor: Tensor, state: State, blank: bool) -> None:
        plan, name = self.state_of(tensor)
        self.client.write(plan, [name], {name: tensor})
        self._watches.add(tensor)

    def _after_step(self, plan: Plan) -> None:
        pass
