"""The notebooks. Their cells assert what their prose claims, so running them checks it."""

import os
import re
from pathlib import Path

import pytest

pytest.importorskip("nbclient")  # `make gpu-check` collects this file, and installs nothing

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"
NAMES = ["adaptive_compute", "mixture_of_experts", "surgery", "tour"]

# What runs in place of a cell with one of these tags, so that the tests download nothing
STAND_INS = {
    "download-classifier": """
from transformers import ByT5Tokenizer, DistilBertConfig, DistilBertForSequenceClassification
torch.manual_seed(0)
sizes = dict(vocab_size=384, dim=32, hidden_dim=32, n_heads=2, n_layers=3, initializer_range=0.1)
tokenizer = ByT5Tokenizer()
classifier = DistilBertForSequenceClassification(DistilBertConfig(**sizes))
sentences = [f"{7919 * n:x}" for n in range(2000)]
"""
}

each_notebook = pytest.mark.parametrize("name", NAMES)


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


def cells(notebook, kind):
    return [cell for cell in notebook.cells if cell.cell_type == kind]


def pictures(notebook):
    """The formats of each code cell's pictures."""
    return [
        [kind for out in cell.outputs for kind in out.get("data", ()) if kind.startswith("image/")]
        for cell in cells(notebook, "code")
    ]


def test_no_notebook_is_left_out():
    assert sorted(path.stem for path in FOLDER.glob("*.ipynb")) == NAMES


@each_notebook
def test_a_notebook_runs_in_a_clean_kernel_and_draws_its_pictures_again(name, tmp_path):
    # With no folders to search, "python3" is this interpreter, whatever kernels are installed.
    specs = KernelSpecManager(kernel_dirs=[])
    manager = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=specs)
    env = {**os.environ, "IPYTHONDIR": str(tmp_path), "OMP_NUM_THREADS": "1"}
    env.pop("MPLBACKEND", None)  # it would take the place of the notebook's own

    notebook = read(name)
    for cell in cells(notebook, "code"):
        for tag in STAND_INS.keys() & cell.metadata.get("tags", ()):
            cell.source = STAND_INS[tag]
    client = NotebookClient(notebook, km=manager)
    executed = client.execute(cwd=str(tmp_path), env=env, cleanup_kc=True)

    assert pictures(executed) == pictures(read(name))


@each_notebook
def test_a_notebook_is_stored_as_one_clean_run_with_pictures(name):
    notebook = read(name)
    nbformat.validate(notebook)
    code = cells(notebook, "code")
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert any(pictures(notebook))
    for cell in code:
        for out in cell.outputs:
            assert out.output_type != "error", cell.source
            assert out.get("name") != "stderr", out.text
    assert (FOLDER / f"{name}.ipynb").stat().st_size < 400_000


@each_notebook
def test_a_notebook_links_only_to_files_that_exist(name):
    prose = "\n".join(cell.source for cell in cells(read(name), "markdown"))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert targets
    assert [target for target in targets if not (FOLDER / target).exists()] == []
