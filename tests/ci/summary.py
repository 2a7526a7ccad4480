"""Counts the test cases of a CI run, and says which failed, which were skipped, and why.

    summary.py FILE...

A .json file holds Bazel's build events (--build_event_json_file), and an .xml file is a JUnit report. The last line
printed is "N passed, M failed, K skipped". A target with no report of its cases counts as one case. The exit status is
1 if something failed or nothing passed.
"""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlparse
from urllib.request import url2pathname
from xml.etree import ElementTree


class Case(NamedTuple):
    status: str  # passed, failed or skipped
    place: str
    reason: str = ""


def cases_in_report(report: Path, target: str) -> Iterator[Case]:
    for case in ElementTree.parse(report).iter("testcase"):
        skip = case.find("skipped")
        if case.find("failure") is not None or case.find("error") is not None:
            yield Case("failed", target, case.get("name", ""))
        elif skip is not None:
            # GoogleTest puts the file and line on a line before the reason.
            yield Case("skipped", target, skip.get("message", "").strip().rpartition("\n")[2])
        elif case.get("status") == "notrun":
            yield Case("skipped", target, "it is disabled")
        else:
            yield Case("passed", target)


def cases_in_result(result: dict[str, Any], target: str) -> list[Case]:
    uris = [output["uri"] for output in result.get("testActionOutput", []) if output["name"] == "test.xml"]
    try:
        cases = [case for uri in uris for case in cases_in_report(Path(url2pathname(urlparse(uri).path)), target)]
    except (OSError, ElementTree.ParseError) as error:
        return [Case("failed", target, f"its report cannot be read: {error}")]
    if result["status"] == "PASSED":
        return cases or [Case("failed", target, "it ran no case")]
    if all(case.status != "failed" for case in cases):
        # A sanitizer or a crash can fail a program all of whose cases passed.
        cases.append(Case("failed", target, result["status"]))
    return cases


def cases_in_events(path: Path) -> list[Case]:
    cases, without_result, incompatible, succeeded = [], set(), set(), False
    for event in map(json.loads, path.read_text().splitlines()):
        ((kind, subject),) = event["id"].items()
        target = f"{subject.get('label')} ({path.stem})"
        if "testSize" in event.get("configured", {}):
            without_result.add(target)
        elif kind == "targetCompleted" and event.get("aborted", {}).get("reason") == "SKIPPED":
            incompatible.add(target)
        elif "testResult" in event:
            without_result.discard(target)
            cases += cases_in_result(event["testResult"], target)
        elif "finished" in event:
            succeeded = event["finished"]["exitCode"]["name"] == "SUCCESS"
    for target in sorted(without_result):
        if target in incompatible:
            cases.append(Case("skipped", target, "the whole target is incompatible with this machine"))
        else:
            cases.append(Case("failed", target, "it was not built or not run"))
    if not succeeded and all(case.status != "failed" for case in cases):
        cases.append(Case("failed", path.stem, "Bazel failed"))
    return cases


def main(paths: list[Path]) -> int:
    cases: list[Case] = []
    for path in paths:
        cases += cases_in_events(path) if path.suffix == ".json" else cases_in_report(path, path.stem)
    for case, count in sorted(Counter(cases).items(), reverse=True):
        if case.status != "passed":
            print(f"{case.status} {count} in {case.place}: {case.reason}")
    totals = Counter(case.status for case in cases)
    print(f"{totals['passed']} passed, {totals['failed']} failed, {totals['skipped']} skipped")
    return 1 if totals["failed"] or not totals["passed"] else 0


if __name__ == "__main__":
    sys.exit(main([Path(argument) for argument in sys.argv[1:]]))
