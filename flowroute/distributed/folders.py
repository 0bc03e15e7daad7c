"""A checkpoint's folder, which holds one whole save at every moment.

The index, `.metadata`, names the files with the data. Each save writes files of new names, then
replaces the index in one step, and only then deletes the files of earlier saves.
"""

import contextlib
import dataclasses
import os
import re
import secrets
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from ..errors import FlowError, first_line

_INDEX = ".metadata"
_DATA = re.compile(r"__\d+_(?:(?P<save>[0-9a-f]{16})_)?\d+\.distcp")  # rank, save, file


def write(folder: Path, state: dict[str, Any]) -> None:
    writer = _Writer(folder)
    try:
        with _reporting(f"Saving to {str(folder)!r}", "What the folder held is unchanged."):
            save(state, storage_writer=writer)
    finally:
        if not writer.may_be_in_index:
            _delete(folder, lambda name: name == writer.name)


def read_index(folder: Path) -> Metadata:
    if not (folder / _INDEX).is_file():
        raise FlowError(
            f"{str(folder)!r} holds no finished checkpoint. Pass the folder that save_checkpoint "
            "wrote. For a file with a state dict, use model.load_state_dict."
        )
    try:
        return FileSystemReader(folder).read_metadata()
    except Exception as error:
        raise FlowError(
            f"The index of the checkpoint in {str(folder)!r} can't be read: {first_line(error)}. "
            "Copy the folder again, or load another."
        ) from error


def read(folder: Path, into: dict[str, Any]) -> None:
    remedy = "The model and the optimizer are unchanged. Copy the folder again, or load another."
    with _reporting(f"Reading {str(folder)!r}", remedy):
        load(into, storage_reader=FileSystemReader(folder))


class _Writer(FileSystemWriter):
    """The first rank alone runs `prepare_global_plan` and `finish`, so its `name` counts."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.folder, self.name, self.may_be_in_index = folder, secrets.token_hex(8), False

    def prepare_local_plan(self, plan: Any) -> Any:
        self.folder.mkdir(parents=True, exist_ok=True)  # torch would warn that it overwrites
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        def renamed(files: Any) -> Any:
            return dataclasses.replace(files, prefix=f"{files.prefix}{self.name}_")

        plans = super().prepare_global_plan(plans)
        return [dataclasses.replace(x, storage_data=renamed(x.storage_data)) for x in plans]

    def finish(self, metadata: Metadata, results: list[Any]) -> None:
        for name in {result.storage_data.relative_path for own in results for result in own}:
            if not (self.folder / name).is_file():
                raise FlowError(f"Another rank wrote {name} elsewhere. All must see one folder")
        # torch deletes an index before it renames the new one, so it gets an empty folder.
        with tempfile.TemporaryDirectory(prefix=_INDEX, dir=self.folder) as staging:
            FileSystemWriter(staging).finish(metadata, results)
            self.may_be_in_index = True
            Path(staging, _INDEX).replace(self.folder / _INDEX)
        _sync(self.folder)  # or a power cut might keep the deletions and lose the new index
        _delete(self.folder, lambda name: name != self.name)


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every system can open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _delete(folder: Path, is_spent: Callable[[str | None], bool]) -> None:
    """Delete data files by the name of their save. The next save gets any that this one can't."""
    with contextlib.suppress(OSError):
        for path in list(folder.iterdir()):
            if (match := _DATA.fullmatch(path.name)) and is_spent(match["save"]):
                path.unlink()


@contextlib.contextmanager
def _reporting(action: str, remedy: str) -> Iterator[None]:
    """torch wraps whatever any rank raises, a Ctrl-C too, in an error that is no `Exception`."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as wrapper:
        failures = {rank: error for rank, (error, _) in wrapper.failures.items()}
        for error in failures.values():
            if not isinstance(error, Exception):
                raise error from None
        rank, error = min(failures.items())
        raise FlowError(f"{action} failed on rank {rank}: {_cause(error)}. {remedy}") from wrapper


def _cause(error: BaseException) -> str:
    """torch's writer meets a full disk with an error of its own, which says little."""
    earlier = error.__context__
    return first_line(earlier if isinstance(earlier, OSError) else error)
