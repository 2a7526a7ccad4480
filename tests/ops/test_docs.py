import torch

from tests.ops import write_docs
from tests.ops.table import supported_targets


def test_the_page_lists_the_table():
    assert write_docs.PAGE.read_text() == write_docs.current_page(), "run tools/python -m tests.ops.write_docs"


def test_every_entry_is_an_overload_that_pytorch_has():
    aten = [target.split(".")[1:] for target in supported_targets() if target.startswith("aten.")]
    assert len(aten) >= 250
    assert [op for op in aten if not hasattr(getattr(torch.ops.aten, op[0], None), op[1])] == []
