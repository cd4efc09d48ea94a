"""A directory of checkpoints, which one process at a time writes atomically."""

import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import jax
import numpy as np

from jaxpg.storage.migrations import FORMAT_VERSION, migrate_record
from jaxpg.storage.record import Record

MARKER_FILE = "jaxpg.json"  # Holds the format version, and is also the lock file.
CHECKPOINT_PREFIX = "checkpoint-"
CHECKPOINTS_TO_KEEP = 2
DirectoryPath = str | os.PathLike


class StoreError(ValueError):
    """A directory cannot be used as requested. Its contents are unchanged."""


def resolve_directory(directory: DirectoryPath) -> Path:
    """Return `directory` as an absolute path, with `~` expanded. A URL raises `StoreError`."""
    # One slash suffices, since `Path` collapses the two of "gs://".
    if re.match(r"[A-Za-z][\w+.:-]+:/", str(directory)):
        raise StoreError(
            f"{directory} is a URL, and jaxpg supports only file system paths: "
            "use a local or mounted directory, and copy it afterwards"
        )
    return Path(directory).expanduser().resolve()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` if necessary, and hold its write lock. Only JAX process 0 does so.

    The lock is the operating system's, so it is released when the process dies. It is not
    re-entrant: a second call fails in the same process too.

    Raises:
        StoreError: The directory is locked, is not writable, holds unrelated files or a newer
            format, or is on a file system without locks.
    """
    if jax.process_index() > 0:
        yield
        return
    import filelock  # Slow to import.

    with _open_marker(directory) as marker:
        # Unlike `FileLock`, this never writes to the file or deletes it, and never falls back to
        # a soft lock, which a killed process would leave behind. Closing the file releases it.
        try:
            is_acquired = filelock.lock_descriptor(marker.fileno(), blocking=False)
        except OSError as error:
            raise StoreError(
                f"the file system of {directory} has no flock ({error.strerror}), so two jobs "
                "could overwrite each other: use a directory on a local disk, or mount with locks"
            ) from error
        if not is_acquired:
            raise StoreError(f"another process is running in {directory}: wait for it or stop it")
        _check_marker(directory)
        yield


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the complete checkpoints in `directory`, oldest first."""
    return sorted(directory.glob(CHECKPOINT_PREFIX + "[0-9]" * 9))


def read_record(directory: Path) -> Record:
    """Return the newest checkpoint in `directory`, migrated to the current format.

    Raises:
        StoreError: There is no checkpoint, or the newest one is damaged or has a newer format.
    """
    if not (directory / MARKER_FILE).is_file():
        cause = f"it has no {MARKER_FILE}" if directory.exists() else "it does not exist"
        raise StoreError(f"{directory} is not a directory of jaxpg results: {cause}")
    _check_marker(directory)
    if not (checkpoints := list_checkpoints(directory)):
        raise StoreError(f"{directory} has no checkpoint yet: its job has not made its first save")
    *older, newest = checkpoints
    try:
        record, version = _read_checkpoint(newest)
        record = migrate_record(record, version)
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        remedy = f": remove it to fall back to {older[-1].name}" if older else ""
        raise StoreError(
            f"{newest} is damaged or not jaxpg's ({_summarize_error(error)}){remedy}"
        ) from error
    _check_version(directory, version)
    return record


def write_record(directory: Path, record: Record) -> None:
    """Add `record` to a locked `directory` as a checkpoint, and then delete the oldest ones.

    Only JAX process 0 writes.
    """
    if jax.process_index() > 0:
        return
    existing = list_checkpoints(directory)
    index = int(existing[-1].name.removeprefix(CHECKPOINT_PREFIX)) + 1 if existing else 0
    path = directory / f"{CHECKPOINT_PREFIX}{index:09d}"
    temporary_path = path.with_suffix(".tmp")
    try:
        shutil.rmtree(temporary_path, ignore_errors=True)
        _write_checkpoint(temporary_path, record)
        _update_marker(directory)
        temporary_path.rename(path)
    except (OSError, ValueError) as error:
        shutil.rmtree(temporary_path, ignore_errors=True)
        raise StoreError(
            f"could not save {path} ({_summarize_error(error)}). Earlier checkpoints are intact: "
            "free disk space or fix the permissions, then repeat the call to resume"
        ) from error
    for expired in [*existing, path][:-CHECKPOINTS_TO_KEEP]:
        shutil.rmtree(expired)


def write_atomic(path: Path, text: str) -> None:
    """Replace the file at `path` atomically, unless it holds `text`. Only JAX process 0 writes."""
    content = text.encode()
    if jax.process_index() > 0 or (path.exists() and path.read_bytes() == content):
        return
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    temporary_path.write_bytes(content)
    temporary_path.replace(path)


def _read_checkpoint(path: Path) -> tuple[Record, int]:
    """Return the record in the checkpoint at `path`, as it was stored, and its format version."""
    meta = json.loads((path / "meta.json").read_bytes())
    with (path / "arrays.npz").open("rb") as file:
        archive = np.load(file, allow_pickle=False)  # Reading verifies the zip file's checksums.
        arrays = {name: archive[name].view(dtype) for name, dtype in meta.pop("dtypes").items()}
    version = meta.pop("format", 1)
    return Record(meta, arrays), version


def _write_checkpoint(path: Path, record: Record) -> None:
    # NumPy's file format does not preserve dtypes such as bfloat16.
    dtypes = {name: array.dtype.name for name, array in record.arrays.items()}
    meta = {"format": FORMAT_VERSION, **record.meta, "dtypes": dtypes}
    path.mkdir()
    with _open_synced(path / "meta.json") as file:
        file.write(json.dumps(meta, indent=1).encode())
    with _open_synced(path / "arrays.npz") as file:
        np.savez(file, allow_pickle=False, **record.arrays)


@contextmanager
def _open_synced(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for writing, and flush it to the disk before closing it."""
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _open_marker(directory: Path) -> IO[bytes]:
    """Open the marker file without truncating it. It is created only in an empty `directory`."""
    path = directory / MARKER_FILE
    try:
        directory.mkdir(parents=True, exist_ok=True)
        names = [child.name for child in directory.iterdir() if not child.name.startswith(".")]
        if names and not path.exists():
            raise StoreError(
                f"{directory} holds other files ({names[0]}): choose an empty directory"
            )
        return path.open("a+b")
    except OSError as error:
        raise StoreError(f"cannot write to the directory {directory}: {error.strerror}") from error


def _encode_marker(version: int) -> bytes:
    return json.dumps({"format": version}).encode()


def _update_marker(directory: Path) -> None:
    """Write the current format version in place, since a rename would replace the locked inode."""
    path, content = directory / MARKER_FILE, _encode_marker(FORMAT_VERSION)
    if path.read_bytes() != content:
        with _open_synced(path) as file:
            file.write(content)


def _check_marker(directory: Path) -> None:
    """Raise unless the marker file is valid, or is a truncated one, which the next save repairs."""
    path = directory / MARKER_FILE
    content = path.read_bytes().rstrip(b"\0")
    if any(_encode_marker(version).startswith(content) for version in range(1, FORMAT_VERSION + 1)):
        return
    try:
        version = int(json.loads(content)["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise StoreError(
            f"{path} is damaged or not jaxpg's: if the directory holds jaxpg's results, "
            "empty that file, and otherwise choose another directory"
        ) from error
    _check_version(directory, version)


def _check_version(directory: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{directory} has format {version}, and this jaxpg reads up to format "
            f"{FORMAT_VERSION}: upgrade jaxpg"
        )


def _summarize_error(error: Exception) -> str:
    return " ".join(str(error).split())[:160] or type(error).__name__
