"""examples/tasks.py and examples/two_models.py."""

import re

import pytest

from .running import run_here


def test_every_task_is_learned_and_has_its_own_loss_and_metric():
    found = dict(re.findall(r"(\w+/\w+): ([\d.]+)", run_here("tasks.py", "--quick")))
    assert {key.split("/")[0] for key in found if key.endswith("/loss")} == {
        *("digits", "wine", "cancer", "diabetes")
    }
    assert min(float(found[f"{task}/accuracy"]) for task in ("digits", "wine", "cancer")) > 0.8
    assert float(found["diabetes/r2"]) > 0.2


def test_the_cascade_of_two_models_keeps_its_budget_on_a_file_from_windows(tmp_path):
    text, picture = tmp_path / "rated.txt", tmp_path / "curve.png"
    lines = (f"{n % 2 - 0.5}\t{['bad', 'good'][n % 2]} {n:x}\r\n\n" for n in range(500))
    text.write_text("".join(lines), "utf-8-sig")
    printed = run_here("two_models.py", str(text), "--quick", f"--picture={picture}")
    assert "at most 35% of the FLOPs" in printed
    assert "On 100 test sentences" in printed
    assert float(re.search(r"cascade +([\d.]+)%", printed)[1]) > 80
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("1\ta café\n".encode("cp1252"), "Save it as UTF-8"),
        (b"1\tgood\n-1,bad\n", "Line 2 has no tab"),
        (b"rating\ttext\n", "could not convert string to float: 'rating'"),
    ],
)
def test_a_file_that_it_cannot_read_is_named(content, words, tmp_path, capsys):
    (tmp_path / "rated.txt").write_bytes(content)
    with pytest.raises(SystemExit):
        run_here("two_models.py", str(tmp_path / "rated.txt"), "--quick")
    assert words in capsys.readouterr().err
