"""Files as people save them give the clean file's result, or a message that names the cause."""

import shutil
import zipfile

import numpy as np
import pytest

from tests.end_to_end.reports import bits
from tests.end_to_end.wrappers import labelled
from tests.harness import Results, lockstep, refusal

RECIPE = 'optimizer = "adamw"\nweight-decay = 0.1  # café\n\n[[group]]\nmatch = "*.bias"\nweight-decay = 0\n'


def compiled(convnet, recipe):
    path = convnet.new_path("toml")
    path.write_bytes(recipe)
    return convnet.compile(config=path).read_bytes()


def test_recipes(convnet):
    forms = ["\ufeff" + RECIPE, RECIPE.replace("\n", "\r\n"), RECIPE.replace("-", "_"), RECIPE.rstrip()]
    assert {compiled(convnet, form.encode()) for form in forms} == {compiled(convnet, RECIPE.encode())}


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (RECIPE.encode("utf-16"), "UTF-16; save it as UTF-8"),
        (RECIPE.encode("latin-1"), "utf-8"),
        (b"lr = 1\n" + b"#" * 2**20, "over 1 MiB"),
        (b"lr = " + b"[" * 100_000, "nested"),
        (b"a" + b".a" * 100_000 + b" = 1", "no recipe key 'a'"),
        (b"[[~group]]", "expected bare key"),
        ("é = 1".encode(), "recipe.toml:1: "),
        (b"weight-decay = 1\nweight_decay = 2", "given twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_recipes_that_cannot_be_read(convnet, tmp_path, recipe, cause):
    (tmp_path / "recipe.toml").write_bytes(recipe)
    assert cause in convnet.refused_compile(config=tmp_path / "recipe.toml")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("real", "whole", "order"), [("<f8", "<i4", "C"), ("<f4", "<i8", "F"), (">f4", ">i8", "C"), (">f8", ">u2", "F")]
)
def test_arrays(convnet, convnet_plan, tmp_path, save, real, whole, order):
    batch = labelled(5, 2, 5, 6, classes=3)
    save(tmp_path / "data.npz", x=batch["x"].numpy().astype(real, order), y=batch["y"].numpy().astype(whole))
    assert bits(convnet.run(convnet_plan, tmp_path / "data.npz", batch_size=5)) == bits(
        convnet.run(convnet_plan, [batch])
    )


def test_paths_with_spaces_and_accents(convnet, convnet_plan, pictures, tmp_path):
    folder = tmp_path / "mes données 模型"
    data = convnet.write(pictures, folder / "lot n° 1")
    archive, plan, out = (
        shutil.copy(convnet.archive, folder / "modèle 1.pt2"),
        folder / "é 1.plan",
        folder / "résultat 1",
    )
    lockstep("compile", archive, "-o", plan, "--lr", 0.05, "--momentum", 0.9, "--dump-ir", folder / "étapes 1")
    lockstep("run", plan, "--data", data, "--out", out, "--checkpoint-every", 2, "--profile")
    lockstep("inspect", folder / "étapes 1" / "00-import.mlir", "--html", folder / "vue 1.html", "--profile", out)
    assert bits(Results(out)) == bits(convnet.run(convnet_plan, pictures))


def test_limits_on_size_and_nesting(convnet, tmp_path):
    (tmp_path / "deep.mlir").write_text("ls.program {a = " + "[" * 5_000_000)
    assert "nests more than 200 levels" in refusal("compile", tmp_path / "deep.mlir", "-o", tmp_path / "plan")
    with (
        zipfile.ZipFile(convnet.archive) as sound,
        zipfile.ZipFile(tmp_path / "bomb.pt2", "w", zipfile.ZIP_BZIP2) as bomb,
    ):
        for name in sound.namelist():
            bomb.writestr(name, b" " * 5_000_000 if name.endswith("models/model.json") else sound.read(name))
    assert "compressed more than 1,032 times" in refusal("compile", tmp_path / "bomb.pt2", "-o", tmp_path / "plan")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_only_a_used_array_must_hold_numbers(convnet, convnet_plan, tmp_path, save):
    batch, path = labelled(5, 2, 5, 6, classes=3), tmp_path / "data.npz"
    others = {
        "names": np.array(["cat", "dog"]),
        "notes": np.array([{}, None]),
        "ids": np.array([2**64 - 1], "u8"),
        "waves": np.ones(5, "c8"),
        "records": np.zeros(5, "f4,i4"),
    }
    save(path, **batch, **others)
    assert bits(convnet.run(convnet_plan, path, batch_size=5)) == bits(convnet.run(convnet_plan, [batch]))
    save(path, x=batch["x"], y=others["waves"])
    assert "array 'y': its element type '<c8'" in convnet.refused_run(convnet_plan, path, batch_size=5)
    save(path, x=batch["x"], names=others["names"])
    assert "the data has 'names'" in convnet.refused_run(convnet_plan, path, batch_size=5)


def test_damage_in_a_large_array(convnet, convnet_plan, tmp_path):
    path, rows = tmp_path / "data.npz", 2**28 // 240 + 1
    np.savez(path, x=np.zeros((rows, 2, 5, 6), "f4"), y=np.zeros(rows, "u1"))
    with path.open("r+b") as file:
        file.seek(2**27)
        file.write(b"\1")
    message = convnet.refused_run(convnet_plan, path, batch_size=5, steps=1)
    path.unlink()
    assert "array 'x': it is damaged" in message


def test_folder_goes_in_natural_order_and_names_what_it_leaves(convnet, convnet_plan, tmp_path):
    names = ["0.npz", "2.NPZ", "03.npz", "10.npz", "a.npz", "a2-9.npz", "a2-10.npz", "a10-1.Safetensors"]
    data = tmp_path / "data"
    data.mkdir()
    for rows, name in enumerate(names, 2):
        with (data / name).open("wb") as file:
            np.savez(file, **labelled(rows, 2, 5, 6, classes=3))
    (data / "11.npy").touch()
    (data / "more").mkdir()
    done = lockstep("run", convnet_plan, "--data", data, "--out", tmp_path / "out")
    assert [row["rows"] for row in Results(tmp_path / "out").metrics] == list(range(2, 10))
    assert "'11.npy'" in done.stderr
    assert "'more'" in done.stderr
