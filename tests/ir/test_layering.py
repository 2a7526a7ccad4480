"""The shared passes ask ops through interfaces and traits, and a target through its description."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = {
    path: path.read_text()
    for path in (ROOT / "passes").rglob("*")
    if path.suffix in (".cc", ".h") and not path.stem.endswith("_test")
}
# Passes make and rearrange the ops of these families: the step's frame, loops, collectives, fusions and markers.
STRUCTURE = {"program", "control_flow", "collectives", "mesh", "fusion", "precision"}


def lines_with(pattern, outside=()):
    return [
        f"{path.relative_to(ROOT)}: {line.strip()}"
        for path, text in SOURCES.items()
        for line in text.splitlines()
        if re.search(pattern, line.partition("//")[0]) and path.parent.name not in outside
    ]


def test_no_pass_names_a_primitive():
    families = [path for path in (ROOT / "ops").glob("*.td") if path.stem not in STRUCTURE]
    classes = [name for path in families for name in re.findall(r"^def (\w+Op)\b", path.read_text(), re.MULTILINE)]
    assert "MatMulOp" in classes and len(SOURCES) > 30
    assert lines_with(rf"(?<!kernel::)\b({'|'.join(classes)})\b") == []


def test_no_pass_matches_an_ops_name():
    assert lines_with(r'"ls\.\w+"|(stripDialect|getStringRef)\(\)( [=!]=|\.(starts|ends)_with)') == []


def test_no_pass_asks_for_the_targets_name():
    assert lines_with(r'isCuda|"cuda"', outside=["recipe"]) == []


def test_a_pass_leads_to_its_file_and_its_test():
    names = re.findall(r'^ *\{"([a-z-]+)",', SOURCES[ROOT / "passes/pipeline.cc"], re.MULTILINE)
    assert "differentiate" in names
    for name in names:
        (source,) = (ROOT / "passes").glob(f"*/{name.replace('-', '_')}.cc")
        assert f"--{name}" in (ROOT / "tests/ir" / source.parent.name / f"{source.stem}.mlir").read_text()
