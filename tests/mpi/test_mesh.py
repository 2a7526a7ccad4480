"""Jobs whose processes hold parts of a replica."""

import json

from safetensors.torch import load_file

from tests.harness import assert_same_updates, layout, train
from tests.mpi.jobs import Job, joined, steps_of, write_own


def test_own_rows_are_pooled_and_the_run_resumes_on_another_mesh(classifier):
    c = classifier
    shards = [[c.rows(count) for count in counts] for counts in [(3,), (1, 5, 4), (2, 2)]]
    data, plan = write_own(c.exported, shards), c.exported.compile(mesh="tensor=2,pipeline=2", zero=1, **c.recipe)
    out = c.exported.new_path("out")

    def resume(devices, **more):
        changes = {process: {"devices": layout([1] * count)["devices"]} for process, count in enumerate(devices)}
        with Job(3, plan, out, changes, data=data, resume=True, max_shard_size="8KB", **more) as job:
            return job.results()

    resume((1, 4, 3), steps=2)
    resume((2, 1, 3), mesh="tensor=3", steps=6, profile=True)

    places = json.loads((out / "model/model.safetensors.index.json").read_text())["weight_map"]
    weights = {name: load_file(out / "model" / file)[name] for name, file in places.items()}
    _, expected = train(c.exported.model, [joined(parts) for parts in steps_of(shards)] * 2, **c.recipe)
    assert len(set(places.values())) > 1
    assert_same_updates(weights, expected, c.exported.model.state_dict())
    assert "in stage 1, the mean of 3" in (out / "profile.txt").read_text()
