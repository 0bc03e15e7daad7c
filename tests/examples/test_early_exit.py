"""examples/early_exit.py. An empty folder as --model shows that quick mode downloads nothing."""

import re

import pytest

from .running import run_here


def table(printed):
    rows = re.findall(r"([\d.]+)% +([\d.]+)% +([\d.]+) +[\d.]+\n", printed)
    return [tuple(map(float, row)) for row in rows]


def test_it_measures_on_lines_that_it_kept_back_and_draws_the_curve(tmp_path):
    text, picture = tmp_path / "text.txt", tmp_path / "curve.png"
    text.write_text("".join(f"{n * 7919:x}\r\n\n" for n in range(1000)) * 2, "utf-8-sig")
    common = [str(text), "--quick", f"--model={tmp_path}", f"--picture={picture}"]
    common += ["--batch-size=100", "--agreement", "0.98", "0.9", "0.999"]
    printed = run_here("early_exit.py", *common, f"--save={tmp_path / 'fast'}")
    assert "On 200 test sentences" in printed
    assert "Left out: Too little data" in printed
    strict, loose = table(printed)
    assert (strict[0], loose[0]) == (98, 90)
    assert loose[2] < strict[2] < 3
    assert picture.read_bytes().startswith(b"\x89PNG")
    loaded = run_here("early_exit.py", *common, "--sort", f"--load={tmp_path / 'fast'}")
    assert table(loaded) == [strict, loose]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_it_says_that_a_file_is_not_utf_8(encoding, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("a café\n", encoding)
    with pytest.raises(SystemExit):
        run_here("early_exit.py", str(tmp_path / "text.txt"), "--quick")
    assert "Save it as UTF-8" in capsys.readouterr().err
