"""The demo, and every Python block in the README and the docs."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(
        r"^```(?:python|pycon)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_on_a_page_runs_and_prints_what_it_shows(page):
    names = {"__name__": "__main__"}
    for block in python_blocks(page):
        if block.startswith(">>>"):
            test = doctest.DocTestParser().get_doctest(block, names, page.name, str(page), 0)
            runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
            assert runner.run(test, clear_globs=False).failed == 0
            names = test.globs
        else:
            exec(compile(block, str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_demo_halves_the_flops_within_a_point_of_accuracy():
    command = [sys.executable, ROOT / "examples" / "digits.py"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = re.findall(r"([\d.]+)% +(\d+) +(\d+) +([\d.]+) +[\d.]+ ms", printed)
    (accuracy, cheap, costly, flops), baseline = ([float(cell) for cell in row] for row in rows)
    assert baseline[0] > 97
    assert accuracy >= baseline[0] - 1
    assert flops <= baseline[3] / 2
    assert cheap > costly > 0
    assert baseline[1:3] == [0, cheap + costly]
