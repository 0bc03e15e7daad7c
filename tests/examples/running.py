"""Running the scripts in examples/."""

import contextlib
import io
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]


def run_here(script, *arguments):
    """What it prints. In this process, which spares the seconds that importing torch takes."""
    path = ROOT / "examples" / script
    with (
        mock.patch.object(sys, "argv", [str(path), *arguments]),
        mock.patch.object(sys, "path", [str(path.parent), *sys.path]),
        mock.patch.dict(os.environ),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise
    return printed.getvalue()
