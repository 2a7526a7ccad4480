"""The count at the end of .ci/run, from events and reports in the forms that Bazel, pytest and GoogleTest write."""

import json

import pytest

from tests.ci.summary import main

PASSED = '<testcase name="good"/>'


def declared(label):
    return {"id": {"targetConfigured": {"label": label}}, "configured": {"testSize": "SMALL"}}


@pytest.fixture
def ran(tmp_path):
    def events(label, status, cases):
        report = tmp_path / f"{label} report.xml"
        report.write_text(f"<testsuites><testsuite>{cases}</testsuite></testsuites>")
        result = {"status": status, "testActionOutput": [{"name": "test.xml", "uri": report.as_uri()}]}
        return [declared(label), {"id": {"testResult": {"label": label}}, "testResult": result}]

    return events


@pytest.fixture
def summary(tmp_path, capsys):
    def summarise(events, exit_code):
        finished = {"id": {"buildFinished": {}}, "finished": {"exitCode": {"name": exit_code}}}
        (tmp_path / "run.json").write_text("\n".join(map(json.dumps, [*events, finished])))
        return main([tmp_path / "run.json"]), capsys.readouterr().out.splitlines()

    return summarise


def test_skips_are_counted_with_their_reasons(ran, summary):
    skipped = '<testcase><skipped message="a.cc:3&#x0A;no GPU&#x0A;"/></testcase>'
    incompatible = {"id": {"targetCompleted": {"label": "b"}}, "aborted": {"reason": "SKIPPED"}}
    assert summary([*ran("a", "PASSED", PASSED * 3 + skipped * 2), declared("b"), incompatible], "SUCCESS") == (
        0,
        [
            "skipped 1 in b (run): the whole target is incompatible with this machine",
            "skipped 2 in a (run): no GPU",
            "3 passed, 0 failed, 3 skipped",
        ],
    )


def test_each_way_to_fail_counts_once(ran, summary):
    events = [
        *ran("wrong", "FAILED", '<testcase name="bad"><failure/></testcase>'),
        *ran("racy", "FAILED", PASSED),
        *ran("empty", "PASSED", ""),
        *ran("garbled", "PASSED", "<"),
        declared("unbuilt"),
    ]
    status, lines = summary(events, "TESTS_FAILED")
    assert (status, lines[-1]) == (1, "1 passed, 5 failed, 0 skipped")


def test_a_build_failure_outside_the_tests_counts(ran, summary):
    status, lines = summary(ran("a", "PASSED", PASSED), "BUILD_FAILURE")
    assert (status, lines[-1]) == (1, "1 passed, 1 failed, 0 skipped")


def test_a_run_of_nothing_fails(summary):
    assert summary([], "SUCCESS") == (1, ["0 passed, 0 failed, 0 skipped"])
