"""Writing a model's folder so that the save either finishes or changes nothing.

The files are written into a subfolder. One rename declares that subfolder whole, and its files are
then moved out. If the process is killed while they move, the next save or load moves the rest.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import FlowError, first_line
from ..trials.interrupts import deferring_interrupts

CONFIG = "config.json"
SPARE = "flowroute.json"  # our entry of CONFIG, since `config.save_pretrained` would write over it
# A Trainer leaves names with a leading underscore out of its uploads.
UNFINISHED, _FINISHED = "_unfinished_save", "_finished_save"
_INTERIM = ".interim"  # such a file holds the place of the one with its name, while the others move


def weight_files(variant: str | None) -> tuple[str, str]:
    """The names of the one file of weights, and of the index that shards have in its place."""
    infix = "" if variant is None else f".{variant}"
    return f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"


@contextlib.contextmanager
def writing(folder: Any, variant: str | None = None) -> Iterator[Path]:
    """Yields a folder to fill. Its files then replace the model in `folder`, and others stay."""
    folder = Path(folder)
    if folder.is_file():
        raise FlowError(f"{str(folder)!r} is a file, but a model is saved as a folder. Pass one.")
    finish(folder)
    aside, is_new = folder / UNFINISHED, not folder.exists()
    shutil.rmtree(aside, ignore_errors=True)  # what a killed save left
    aside.mkdir(parents=True, exist_ok=True)
    try:
        yield aside
        if (aside / (index := weight_files(variant)[1])).exists():
            (aside / f"{index}{_INTERIM}").write_text("{}")  # or a loader might mix the shards
        for file in _files_in(aside):
            with file.open("rb+") as opened:  # or a power cut might keep the name and not the data
                os.fsync(opened.fileno())
        for name in _earlier_files(folder, variant):
            if not (aside / name).exists():
                (aside / name).touch()  # an empty file stands for one to delete
    except BaseException:
        shutil.rmtree(aside, ignore_errors=True)
        with contextlib.suppress(OSError):
            if is_new:
                folder.rmdir()
        raise
    with deferring_interrupts():
        aside.rename(folder / _FINISHED)
        finish(folder)


def finish(folder: Path) -> None:
    """Move a whole save into place. Several processes may do so at once."""
    finished = folder / _FINISHED
    for file in sorted(_files_in(finished), key=_turn_of):
        place = folder / str(file.relative_to(finished)).removesuffix(_INTERIM)
        try:
            if file.stat().st_size:
                place.parent.mkdir(parents=True, exist_ok=True)
                file.replace(place)
            else:
                place.unlink(missing_ok=True)
                file.unlink()
        except FileNotFoundError:  # another process has moved it
            pass
        except OSError as error:
            raise FlowError(
                f"The last save is whole, but part of it is still in {str(finished)!r}: "
                f"{first_line(error)}. Load or save the model where its folder can be written to."
            ) from error
    shutil.rmtree(finished, ignore_errors=True)


def _turn_of(file: Path) -> tuple[Any, ...]:
    """The stock loaders must stop before they meet a new weight, and until they have them all."""
    return file.suffix != _INTERIM, file.name != CONFIG, ".index" in file.suffixes, file


def _files_in(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def _earlier_files(folder: Path, variant: str | None) -> list[str]:
    """Loaders would prefer the one file of an earlier save to the shards of this one."""
    whole, index = weight_files(variant)
    shard = re.escape(whole.removesuffix(".safetensors")) + r"-\d{5}-of-\d{5}\.safetensors"
    return [x for x in os.listdir(folder) if x in (whole, index, SPARE) or re.fullmatch(shard, x)]
