"""Writes sound files for the fuzzers to start from: seeds.py LOCKSTEP, in the folder where they will run."""

import io
import json
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save
from torch import Tensor, nn

RECIPE = """optimizer = "adamw"
weight_decay = 0.1
schedule = "cosine"
schedule-steps = 9
recompute = ["conv"]
batch-axis = {x = 0}
[[group]]
match = "*.bias"
lr = 1e-2
"""


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv1d(2, 3, 3, 2)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        scores: Tensor = self.conv(x)[y > 0].transpose(1, 2).flatten(0, 1)
        return scores.softmax(1)[:, 1:].sum()


def add(side: str, reader: str, data: bytes) -> None:
    Path(side).mkdir(exist_ok=True)
    Path(side, f"{reader}{len(data)}").write_bytes(reader.encode() + data)


def main() -> None:
    free = torch.export.Dim.DYNAMIC
    example = torch.ones(3, 2, 9), torch.ones(3, dtype=torch.int64)
    program = torch.export.export(Model(), example, dynamic_shapes=({0: free, 2: free}, {0: free}))
    torch.export.save(program, "template.pt2")
    arrays = {"x": np.asfortranarray(np.ones((3, 2, 9), ">f8")), "y": np.ones(3, np.uint16)}
    np.savez_compressed("data.npz", x=arrays["x"], y=arrays["y"])
    Path("recipe.toml").write_text(RECIPE)
    for words in (
        "compile template.pt2 -o model.plan --config recipe.toml --dump-ir dumps",
        "run model.plan --data data.npz --batch-size 3 --checkpoint-every 1 --epochs 2 --profile --out results",
    ):
        subprocess.run([sys.argv[1], *words.split()], check=True, capture_output=True)

    archive = zipfile.ZipFile("template.pt2")
    add("compiler", "a", Path("template.pt2").read_bytes())
    add(
        "compiler",
        "g",
        json.dumps(
            json.loads(archive.read("template/models/model.json"), object_hook=lambda x: {} if "torch_fn" in x else x)
        ).encode(),
    )
    add("compiler", "w", archive.read("template/data/weights/model_weights_config.json"))
    add("compiler", "r", RECIPE.encode())
    for dump in sorted(Path("dumps").glob("*.mlir"))[:24:7]:
        add("compiler", "d", dump.read_bytes().replace(b"weights = ", b"unused = "))

    plan, part = Path("model.plan").read_bytes(), next(Path("results").glob("checkpoints/*/part-00000")).read_bytes()
    add("runtime", "p", plan)
    add("runtime", "f", plan[64 : 64 + struct.unpack_from("<Q", plan, 16)[0]])
    add("runtime", "c", part)
    add("runtime", "m", part[64 : 64 + struct.unpack_from("<Q", part, 32)[0]])
    add("runtime", "t", Path("data.npz").read_bytes())
    add("runtime", "t", save({"x": np.ones((2, 3), np.float16), "y": arrays["y"]}))
    trace = json.loads(Path("results/trace.json").read_text())
    add("runtime", "j", json.dumps(trace | {"traceEvents": trace["traceEvents"][:6]}).encode())
    add("runtime", "o", b"cpu:0,cpu:1 1,3")
    for array in arrays.values():
        np.save(buffer := io.BytesIO(), array)
        add("runtime", "n", buffer.getvalue())


if __name__ == "__main__":
    main()
