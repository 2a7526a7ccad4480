"""How long a step would take if it were only its products and convolutions, at the machine's best rate."""

import math
import time
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.models import Batch


def best_rate() -> float:
    """Operations a second, in the fastest of many float32 products of side 1,024."""
    square, result, times = torch.randn(1024, 1024), torch.empty(1024, 1024), []
    for _ in range(100):
        start = time.perf_counter()
        torch.mm(square, square, out=result)
        times.append(time.perf_counter() - start)
    return 2 * 1024**3 / min(times)


def grouped_product(left: Sequence[int], *_: object, out_shape: Sequence[int], **__: object) -> int:
    return 2 * math.prod(out_shape) * left[-1]


def operations(model: nn.Module, batches: list[Batch]) -> float:
    """For a mean step: three times the forward pass's, or twice for a frozen linear layer, which has one gradient."""
    frozen: list[int] = []

    def count_frozen(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        frozen.append(2 * output.numel() * inputs[0].shape[-1])

    layers = [each for each in model.modules() if isinstance(each, nn.Linear) and not each.weight.requires_grad]
    hooks = [layer.register_forward_hook(count_frozen) for layer in layers]
    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten._grouped_mm: grouped_product})
    # The counter cannot see the products inside the fused attention, or inside oneDNN's LSTM.
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), counter:
        for batch in batches:
            model(**batch)
    for hook in hooks:
        hook.remove()
    return (3 * counter.get_total_flops() - sum(frozen)) / len(batches)
