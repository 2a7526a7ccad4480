"""Seeded random ways to divide a program's work: a mesh, a split of the rows, and the options that save memory."""

import dataclasses
import math
import re

from tests import harness

MOST_DEVICES = 12
# The sets of axes, each with its weight.
AXES = {
    (): 3,
    ("tensor",): 4,
    ("context",): 3,
    ("pipeline",): 3,
    ("tensor", "context"): 2,
    ("tensor", "pipeline"): 2,
    ("context", "pipeline"): 1,
    ("tensor", "context", "pipeline"): 2,
}


@dataclasses.dataclass
class Layout:
    recipe: dict  # the options of `compile`
    run: dict  # and those of `run`

    def __str__(self):
        return "\n".join(
            " ".join(map(str, [name, *harness.flags(x)])) for name, x in (("compile", self.recipe), ("run", self.run))
        )


def spelled(mesh):
    return ",".join(f"{axis}={size}" for axis, size in mesh.items())


def choose_sizes(rng, axes, least, fixed):
    """Of a mesh with these axes besides the `fixed` ones."""
    while True:
        mesh = {axis: rng.choice([least, 2, 3, 3, 4, 5]) for axis in axes} | fixed
        if math.prod(mesh.values()) <= MOST_DEVICES:
            return mesh


def choose_shards(rng, program):
    """These force placements that the compiler would not choose."""
    weights = [(name, x) for name, x in program.named_parameters() if f"self.{name.split('.')[0]}" in program.source()]
    return [f"{name}={rng.choice([*range(x.dim()), 'none'])}" for name, x in rng.sample(weights, 2)]


def choose_layout(rng, program):
    (axes,) = rng.choices(list(AXES), list(AXES.values()))
    mesh = choose_sizes(rng, axes, 2, {})
    recipe, run = {"zero": rng.choice([0, 0, 0, 1, 2, 3, 3])}, {}
    if mesh:
        recipe["mesh"] = spelled(mesh)
    if "context" in mesh:
        recipe["context_axis"] = rng.choice([["x=1"], ["x=1", "tokens=1"], ["x=1", "tokens=1"]])
    if "tensor" in mesh and rng.random() < 0.3:
        recipe["shard"] = choose_shards(rng, program)
    if rng.random() < (0.7 if "pipeline" in mesh else 0.2):
        recipe["micro_batch"] = rng.randint(1, 2)
    called = sorted(set(re.findall(r"^v\d+ = (?:v\d+ \+ )?self\.(\w+)\(", program.source(), re.MULTILINE)))
    if called and rng.random() < 0.3:
        recipe["recompute"] = rng.choice(["*", *called])

    # A run may choose other sizes for all the axes but the pipeline.
    if (free := [axis for axis in axes if axis != "pipeline"]) and rng.random() < 0.4:
        mesh = choose_sizes(rng, free, 1, {axis: size for axis, size in mesh.items() if axis not in free})
        run["mesh"] = spelled({axis: mesh[axis] for axis in free})
    replica = math.prod(mesh.values())
    split = [rng.randint(0, 3) for _ in range(rng.randint(1, min(4, MOST_DEVICES // replica)))]
    split[rng.randrange(len(split))] += 1
    run |= {"devices": ",".join(f"cpu:{i}" for i in range(replica * len(split))), "split": ",".join(map(str, split))}
    return Layout(recipe, run)
