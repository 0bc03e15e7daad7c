"""Every Python block in the README and the docs."""

import doctest
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from flowroute import MoE

from .distributed.ranks import own_device

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def python_blocks(page):
    return re.findall(
        r"^```(?:python|pycon)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=name_of)
def test_the_code_on_a_page_runs_and_prints_what_it_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # for the folders that it saves
    names = {"__name__": "__main__"}
    for block in python_blocks(page):
        if block.startswith(">>>"):
            test = doctest.DocTestParser().get_doctest(block, names, page.name, str(page), 0)
            runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
            assert runner.run(test, clear_globs=False).failed == 0
            names = test.globs
        else:
            exec(compile(block, str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def follow_the_recipes():
    names, device = {}, own_device()
    for block in python_blocks(ROOT / "docs" / "guide" / "distributed.md")[:3]:
        exec(block, names)
    models = [
        names["on_one_mesh"](MoE(4, 8, 8), device.type),
        names["on_two_meshes"](MoE(4, 8, 8), device.type, 2),
        names["from_meta"](lambda: MoE(4, 8, 8), device.type),
    ]
    for model in models:
        model(torch.randn(dist.get_rank(), 4, device=device)).sum().backward()
    return [len(model.branches.down_proj.grad.to_local()) for model in models]


def test_the_recipes_for_expert_parallelism_run_on_four_ranks(four):
    assert four.run(follow_the_recipes) == [[2, 2, 2]] * 4
