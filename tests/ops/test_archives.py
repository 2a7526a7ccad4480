"""Files that are not sound archives. Each must get a message that names the cause, and no crash."""

import json
import random
import zipfile

import numpy
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.harness import Exported, lockstep, refusal

GRAPH, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv1d(2, 3, 2), nn.Linear(3, 4)

    def forward(self, x, y):
        pooled = nn.functional.max_pool1d(self.conv(x)[:, :, 1:], 2).transpose(1, 2).mean(1)
        return nn.functional.cross_entropy(self.head(pooled).view(x.shape[0], -1), y)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    example = {"x": torch.randn(3, 2, 8), "y": torch.tensor([0, 1, 2])}
    return Exported(tmp_path_factory.mktemp("small"), Small(), example).archive


def rewritten(archive, path, entry, change):
    """A copy of the archive in which `change` has had the bytes of one entry. None removes the entry."""
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            data = change(source.read(name)) if name.endswith(entry) else source.read(name)
            if data is not None:
                target.writestr(name, data)
    return path


def setting(keys, value):
    def change(data):
        place = document = json.loads(data)
        for key in keys[:-1]:
            place = place[key]
        place[keys[-1]] = value
        return json.dumps(document)

    return change


def message(path):
    plan = path.with_suffix(".plan")
    text = refusal("compile", path, "-o", plan)
    assert not plan.exists()
    return text


def zip_of(name):
    def write(path):
        with zipfile.ZipFile(path, "w") as file:
            file.writestr(name, "{}")

    return write


def npz(path):
    with path.open("wb") as file:
        numpy.savez(file, x=numpy.zeros(3))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.mkdir(), "not a file"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_text("import torch\n"), "not a torch.export archive"),
        (lambda path: torch.save(Small().state_dict(), path), "torch.save checkpoint"),
        (lambda path: torch.save({}, path, _use_new_zipfile_serialization=False), "pickle"),
        (lambda path: torch.jit.script(nn.Linear(2, 2)).save(path), "TorchScript"),
        (lambda path: path.write_bytes(b"\x08\x09\x12\x07pytorch"), "ONNX"),
        (lambda path: save_file({"x": torch.zeros(1)}, path), "safetensors"),
        (npz, ".npz"),
        (zip_of("serialized_exported_program.json"), "older export format"),
        (zip_of("notes/today.txt"), "zip file, but not"),
    ],
)
def test_a_foreign_file_is_named(tmp_path, write, cause):
    write(tmp_path / "model.pt2")
    assert cause in message(tmp_path / "model.pt2")


@pytest.mark.parametrize("kept", [0.001, 0.5, 0.999])
def test_a_cut_archive(archive, tmp_path, kept):
    data = archive.read_bytes()
    (tmp_path / "cut.pt2").write_bytes(data[: int(len(data) * kept)])
    assert "cut short" in message(tmp_path / "cut.pt2")


def test_a_flipped_bit_in_a_weight(archive, tmp_path):
    data = bytearray(archive.read_bytes())
    with zipfile.ZipFile(archive) as file:
        data[data.index(file.read("model/data/weights/weight_0"))] ^= 1
    (tmp_path / "flipped.pt2").write_bytes(data)
    assert "weight_0 is damaged" in message(tmp_path / "flipped.pt2")


NODES = ("graph_module", "graph", "nodes")
META = ("config", "head.weight", "tensor_meta")


@pytest.mark.parametrize(
    ("entry", "change", "cause"),
    [
        (GRAPH, lambda data: data[:-9], "not valid JSON"),
        (GRAPH, lambda data: b"[" * 1_000_000, "nests"),
        (GRAPH, setting(NODES, 3), "'nodes' should be a list"),
        (GRAPH, setting(NODES, []), "without defining it"),
        (GRAPH, setting(("schema_version", "major"), 99), "version 99"),
        (GRAPH, setting(("guards_code",), ["L['x'].is_pinned()"]), "L['x'].is_pinned()"),
        (GRAPH, setting(("guards_code",), ["(" * 100_000]), "nests"),
        (GRAPH, lambda data: data.replace(b'"dim1", "arg": {"as_int": 2}', b'"dim1", "arg": {"as_int": 7}'), "axis 7"),
        (
            GRAPH,
            setting(("graph_module", "graph", "tensor_values", "conv1d", "sizes", 2), {"as_int": 9}),
            "the archive records float32[3, 3, 9]",
        ),
        (WEIGHTS, setting((*META, "storage_offset"), {"as_int": 1}), "reaches beyond"),
        (WEIGHTS, setting((*META, "strides", 0), {"as_int": -3}), "out of range"),
        (WEIGHTS, setting((*META, "sizes"), [{"as_int": 2**40}] * 2), "out of range"),
        (WEIGHTS, setting((*META, "dtype"), 9), "'head.weight' with complex"),
        (WEIGHTS, setting(("config", "head.weight", "use_pickle"), True), "never unpickles"),
        ("weight_1", lambda data: None, "lacks its entry data/weights/weight_1"),
    ],
)
def test_a_malformed_archive(archive, tmp_path, entry, change, cause):
    assert cause in message(rewritten(archive, tmp_path / "bad.pt2", entry, change))


def test_a_compressed_archive_gives_the_same_plan(archive, tmp_path):
    compressed = rewritten(archive, tmp_path / "compressed.pt2", GRAPH, lambda data: data)
    for source, plan in (archive, "a.plan"), (compressed, "b.plan"):
        lockstep("compile", source, "-o", tmp_path / plan)
    assert (tmp_path / "a.plan").read_bytes() == (tmp_path / "b.plan").read_bytes()


def places(value, keys=()):
    if keys and keys[-1] not in ("metadata", "device"):
        yield keys
    if isinstance(value, dict | list) and not {"metadata", "device"} & set(keys):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*keys, key))


def test_no_changed_field_crashes(archive, tmp_path):
    with zipfile.ZipFile(archive) as file:
        everywhere = list(places(json.loads(file.read("model/" + GRAPH))))
    chance = random.Random(0)
    wrong_types = [(keys, chance.choice([None, 0, "x", [], {}, 0.5])) for keys in chance.sample(everywhere, 40)]
    integers = [keys for keys in everywhere if "nodes" in keys and {"as_int", "as_ints"} & set(keys[-2:])]
    wrong_values = [(keys, value) for keys in integers for value in chance.sample([-(2**63), -1, 0, 2**31, 2**62], 2)]
    assert wrong_values
    statuses = set()
    for keys, value in wrong_types + wrong_values:
        path = rewritten(archive, tmp_path / "changed.pt2", GRAPH, setting(keys, value))
        done = lockstep("compile", path, "-o", tmp_path / "changed.plan", check=False)
        assert done.returncode == 0 or (done.returncode == 1 and "error" in done.stderr), (keys, value, done.stderr)
        statuses.add(done.returncode)
    assert 1 in statuses
