"""Jobs in which every process reads the same data."""

import torch

from tests.harness import assert_trained_alike, layout, train
from tests.mpi.jobs import Job, run


def assert_same_bits(first, second):
    assert first.losses == second.losses
    torch.testing.assert_close(first.weights, second.weights, rtol=0, atol=0)


def test_processes_and_threads_train_as_one_device(classifier):
    c, start = classifier, classifier.exported.model.state_dict()
    alone = c.exported.run(c.plan, c.data)
    assert_trained_alike(alone, train(c.exported.model, c.batches, **c.recipe), start)

    mixed = run(c.exported, 2, c.plan, c.data, devices="cpu:0,cpu:1")
    assert_trained_alike(mixed, (alone.losses, alone.weights), start)
    assert [line["rows"] for line in mixed.metrics] == [9, 3, 16, 7]
    assert_same_bits(mixed, run(c.exported, 2, c.plan, c.data, devices="cpu:0,cpu:1"))
    assert_same_bits(mixed, run(c.exported, 4, c.plan, c.data))
    assert_same_bits(mixed, c.exported.run(c.plan, c.data, **layout((1, 1, 1, 1))))


def test_uneven_devices_and_shares(classifier):
    c = classifier
    changes = {1: {"devices": "cpu:0,cpu:1"}}
    with Job(2, c.plan, c.exported.new_path("out"), changes, data=c.data, split="0,1,3") as job:
        assert_same_bits(job.results(), c.exported.run(c.plan, c.data, **layout((0, 1, 3))))
        log = job.log.read_text()
    assert log.count("Trained 4 steps") == 1
    assert "process 1, cpu:1: peak memory" in log


def test_evaluation_outputs_reach_the_first_process(classifier):
    c = classifier
    plan = c.exported.compile(eval=True)
    expected = c.exported.run(plan, c.data).outputs
    assert {len(tensor) for tensor in expected.values()} == {4, 35}
    torch.testing.assert_close(run(c.exported, 4, plan, c.data).outputs, expected)


def test_sharded_checkpoint_resumes_on_other_processes(classifier):
    exported, out = classifier.exported, classifier.exported.new_path("out")
    plan = exported.compile(zero=3, **classifier.recipe)
    for processes, steps in ((3, 2), (2, 4)):
        with Job(processes, plan, out, data=classifier.data, steps=steps, resume=True) as job:
            results = job.results()
    expected = train(exported.model, classifier.batches, **classifier.recipe)
    assert_trained_alike(results, expected, exported.model.state_dict())
