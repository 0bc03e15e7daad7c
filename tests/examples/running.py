"""Running the scripts in examples/."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_example(script, *arguments):
    """What it prints."""
    command = [sys.executable, ROOT / "examples" / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
