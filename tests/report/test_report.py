"""`lockstep inspect --json`, and `--html` in a real browser."""

import json
import re

import pytest
import torch
import transformers
from torch import nn

from tests.harness import Exported, lockstep, refusal
from tests.report.browser import firefox

SIZES = "--batch-size", 6, "--devices", "cpu:0,cpu:1", "--split", "1,2"
HOSTILE = "</script><img src=x onerror=document[`title`]=`taken`><!--"
UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20}
ENTER = "\ue007"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh())
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        loss = self.head(self.encoder(x)).square().mean()
        return {"loss": loss, HOSTILE: loss * 2}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    exported = Exported(tmp_path_factory.mktemp("small"), Model(), {"x": torch.randn(4, 4)})
    plan = exported.compile(optimizer="adam")
    return exported, plan, exported.run(plan, [{"x": torch.randn(6, 4)}] * 3, profile=True).folder


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with firefox(tmp_path_factory.mktemp("firefox")) as browser:
        yield browser


def view(browser, name):
    browser.click(f"//nav/a[.='{name}']")
    browser.find(f"//nav/a[.='{name}' and @aria-current]")


def test_json(small):
    _, plan, results = small
    report = json.loads(lockstep("inspect", "--json", plan, *SIZES, "--profile", results).stdout)
    assert report["format"] == 1 and report["inputs"] == [
        {"name": "x", "dtype": "float32", "shape": ["batch", "4"], "batch_axis": 0}
    ]
    assert [output["name"] for output in report["outputs"]] == ["loss", HOSTILE, "grad_norm", "lr"]
    text, memory = lockstep("inspect", plan, *SIZES).stdout, report["memory"]
    assert [device["rows"] for device in memory["devices"]] == [2, 4]
    assert all(f"{device['peak']:,}" in text for device in memory["devices"])
    assert max(sum(moment["by_kind"]) for moment in memory["timeline"]) == memory["devices"][1]["peak"]
    assert f"Collectives: {len(report['collectives'])} a step" in text
    product = next(op for op in report["graph"] if op["op"] == "matmul")
    assert (product["module"], product["types"]) == ("encoder.0", ["f32[batch, 8] split(0)"])
    assert [op["forward"] for op in report["graph"] if op["op"] == "matmul"] == [True] * 2 + [False] * 3
    assert report["graph"][product["operands"][0]]["label"] == "x" and "test_report.py:" in product["source"]
    assert sum(row["operations"] for row in report["profile"]) == 2 * 6 * (2 * 4 * 8 + 3 * 8 * 2)


def test_refusals(small, tmp_path):
    exported, plan, results = small
    assert "profile of another plan" in refusal("inspect", exported.compile(eval=True), "--json", "--profile", results)
    assert "not a trace.json" in refusal("inspect", plan, "--json", "--profile", results / "metrics.jsonl")
    assert "needs --html or --json" in refusal("inspect", plan, "--profile", results)
    assert "would overwrite" in refusal("inspect", plan, "--html", plan)
    assert "nowhere" in refusal("inspect", plan, "--html", tmp_path / "nowhere" / "report.html")


def test_every_view(small, browser, tmp_path):
    _, plan, results = small
    lockstep("inspect", plan, *SIZES, "--profile", results, "--html", tmp_path / "report.html")
    browser.open(tmp_path / "report.html")
    assert browser.texts("summary b") == ["model", "encoder", "head", "optimizer"]
    browser.click("//summary[@title='head']")
    row = "//summary[@title='head']/..//tr[td[starts-with(., 'matmul')]]"
    browser.find(row + "//span[@class='placement ' and .='split(0)']")
    browser.find(row + "//span[.='partial(sum)']")
    browser.click(row + "//a[contains(., '^')]")
    browser.find("//summary[@title='encoder.2']/..//tr[@class='found']")

    view(browser, "Passes")
    browser.click("//option[.='add-optimizer']")
    browser.find("//h2[starts-with(., 'After add-optimizer')]")
    browser.type("//input[@type='search']", "exp_avg_sq")
    assert len(browser.texts(".line.added")) == 6 and not browser.texts(".line:not(.added)")

    view(browser, "Memory")
    assert len(browser.texts("svg path")) == 5 and browser.texts("td:first-child") == ["cpu:0", "cpu:1"]
    for name, cell in ("Collectives", "allreduce sum"), ("Kernels", "matmul"), ("Profile", "matmul"), ("Plan", HOSTILE):
        view(browser, name)
        assert cell in browser.texts("td")
    assert browser.run(
        "return [document.title, document.images.length, performance.getEntriesByType('resource').length]"
    ) == [plan.name, 0, 0]


def test_the_page_shows_the_mesh(small, browser, tmp_path):
    plan = small[0].compile(mesh="tensor=2,pipeline=2", micro_batch=1)
    lockstep("inspect", plan, "--batch-size", 4, "--html", tmp_path / "report.html")
    browser.open(tmp_path / "report.html")
    view(browser, "Mesh")
    assert {"send", "stage 1"} <= set(browser.texts("td"))
    assert any(title.startswith("Stages, idle for an estimated") for title in browser.texts("h2"))


def test_the_memory_axes_measure_the_chart(small, browser, tmp_path):
    memory = json.loads(lockstep("inspect", "--json", small[1], *SIZES).stdout)["memory"]
    lockstep("inspect", small[1], *SIZES, "--html", tmp_path / "report.html")
    browser.open(tmp_path / "report.html")
    view(browser, "Memory")
    assert browser.texts(".y-title, .x-title") == ["Memory in use", "Allocations since the start of the step"]
    (plot,), layers = browser.boxes("svg"), browser.boxes("svg path")

    levels = [float(number) * UNITS[unit] for number, unit in map(str.split, browser.texts(".y-axis .tick"))]
    peak = max(device["peak"] for device in memory["devices"])
    assert len(levels) >= 3 and levels[0] == 0 and levels[-2] < peak <= levels[-1]
    pixels_per_byte = (plot["bottom"] - min(layer["top"] for layer in layers)) / peak
    heights = [plot["bottom"] - (tick["top"] + tick["bottom"]) / 2 for tick in browser.boxes(".y-axis .tick")]
    assert heights == pytest.approx([level * pixels_per_byte for level in levels], abs=1)

    allocations = [int(text) for text in browser.texts(".x-axis .tick")]
    assert len(allocations) >= 4 and allocations[0] == 0
    offsets = [(tick["left"] + tick["right"]) / 2 - plot["left"] for tick in browser.boxes(".x-axis .tick")]
    assert offsets == pytest.approx([index * plot["width"] / len(memory["timeline"]) for index in allocations], abs=1)


def test_the_passes_show_every_line_whole(small, browser, tmp_path):
    lockstep("inspect", small[1], "--html", tmp_path / "report.html")
    browser.open(tmp_path / "report.html")
    view(browser, "Passes")
    browser.click("//option[.='add-optimizer']")
    browser.find("//h2[starts-with(., 'After add-optimizer')]")
    heights = [line["height"] for line in browser.boxes(".line") if line["height"]]
    assert max(heights) >= 2 * min(heights), "no line is long enough to wrap"
    assert browser.run(
        "return [...document.querySelectorAll('.listing, .line')].every(node => node.scrollWidth <= node.clientWidth)"
    )
    assert any("ls.matmul" in line and 'test_report.py":' in line for line in browser.texts(".line"))

    # The lines further down are drawn when they are scrolled to.
    after = "//h2[starts-with(., 'After')]/../div"
    total = int(re.search(r"([\d,]+) lines", browser.texts("h2")[1])[1].replace(",", ""))
    groups = len(browser.boxes(".panes > :last-child .listing > div"))
    assert groups > 1
    for group in range(groups):
        browser.run("document.querySelectorAll('.listing')[1].children[arguments[0]].scrollIntoView()", group)
        browser.find(f"{after}/div[{group + 1}]/div")
    assert len(browser.texts(".panes > :last-child .line")) == total


def test_location_aliases_are_written_out(small, browser, tmp_path):
    lockstep("inspect", small[1], "--html", tmp_path / "report.html")
    browser.open(tmp_path / "report.html")
    dump = '#loc1 = loc("model.py":41:0)\n%1 = ls.exp %0#1 loc(#loc12)\n#loc12 = loc("head"(#loc1))\n'
    assert browser.run("return withoutAliases(arguments[0])", dump) == '%1 = ls.exp %0#1 loc("head"("model.py":41:0))\n'


def test_without_sizes_it_says_which(small, browser, tmp_path):
    (tmp_path / "report.html").write_text(lockstep("inspect", small[1], "--html").stdout)
    browser.open(tmp_path / "report.html")
    view(browser, "Memory")
    assert browser.texts("main code") == ["--size batch=N"]


def test_gpt2_draws_only_what_is_open(browser, tmp_path):
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_head=2, use_cache=False, bos_token_id=0, eos_token_id=0
    )
    example = {name: torch.randint(50, (2, 8)) for name in ("input_ids", "labels")}
    plan = Exported(tmp_path, transformers.GPT2LMHeadModel(config), example).compile(optimizer="adamw")
    lockstep("inspect", plan, "--batch-size", 4, "--html", tmp_path / "report.html")
    browser.open(tmp_path / "report.html")
    browser.type("//input[@type='search']", "h.11.mlp.act" + ENTER)
    browser.find("//summary[@title='transformer.h.11.mlp.act']/..//td[starts-with(., 'gelu')]")
    for name in "Graph", "Passes", "Memory", "Kernels", "Plan":
        view(browser, name)
        assert 10 < len(browser.texts("main *")) < 6000
