"""Where files go: a command's output, the user's secrets, and a run folder that is moved while in use."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from repertory.core.errors import UsageError

# Suffixes that promise a particular format.
_FORMATS = {".onnx", ".pt", ".pth", ".tflite", ".keras", ".pb", ".safetensors", ".pkl", ".pickle", ".zip"}
_FORMATS |= {".npz", ".npy", ".h5", ".hdf5", ".csv", ".parquet", ".json", ".jsonl", ".toml", ".py", ".md"}
_FORMATS |= {".html", ".pdf", ".png", ".jpg", ".svg", ".gif", ".mp4", ".eps", ".jpeg", ".tif", ".xlsx"}
_RUN_RECORDS = ("policy", "best", "checkpoints", "dataset.npz")
_DESCRIPTORS = Path("/proc/self/fd")
_FIRST_NAMES: dict[Path, Path] = {}


def _check_name(file: Path, suffix: str, holds: str) -> None:
    if file.suffix.lower() in _FORMATS - {suffix}:
        raise UsageError(
            f"This command writes {holds}, and cannot write {file.suffix}. "
            f"Name the file {file.with_suffix(suffix).name}."
        )
    for path in (file.resolve(), *file.resolve().parents):
        if path.name in _RUN_RECORDS and file.exists() and (path.parent / "run.json").is_file():
            raise UsageError(f"{file} is one of the files of the run in {path.parent}. Choose another name.")


def check_output(file: Path, suffix: str, holds: str, overwrite: bool = True) -> None:
    """Refuses a path that cannot or should not be written. Call it before the work, so that none is wasted.

    `holds` says what the file will hold, and `suffix` is the usual one for that.
    """
    _check_name(file, suffix, holds)
    if file.is_dir():
        raise UsageError(f"{file} is a folder.")
    if file.exists() and not overwrite:
        raise UsageError(f"{file} exists. Add --overwrite to replace it.")
    nearest = next(folder for folder in file.absolute().parents if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"Cannot write {file}: {nearest} is not a folder that can be written to.")


@contextlib.contextmanager
def writing_output(file: Path) -> Iterator[None]:
    """Makes the file's folder, and turns a failure to write into a UsageError."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {error.strerror}.") from error


def secret_path(name: str) -> Path:
    """Where a secret is kept, whether or not it exists yet."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "repertory", name)


def get_or_create_secret(name: str, make: Callable[[], bytes]) -> Path:
    """The secret's file, which `make` fills at first use. Processes that start together get the same one.

    Raises OSError if the file is missing and cannot be written.
    """
    path = secret_path(name)
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(path.with_name(".lock")):
            if not path.exists():
                # A temporary file has the mode 0600, and the rename shows it to others only when whole.
                with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                    file.write(make())
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(file.name, path)
    return path


@contextlib.contextmanager
def following_folder(folder: Path) -> Iterator[Path]:
    """A path that stays with the folder for the length of a `with` block. Outside Linux, it is `folder`.

    Linux gives each open descriptor a path, which leads to the same folder whatever its name is by then. That
    path works only inside this process, so users and other processes get its `live_location`.
    """
    if not (_DESCRIPTORS.is_dir() and folder.is_dir()):
        yield folder
        return
    descriptor = os.open(folder, os.O_RDONLY)
    path = _DESCRIPTORS / str(descriptor)
    _FIRST_NAMES[path] = folder
    try:
        yield path
    finally:
        del _FIRST_NAMES[path]
        os.close(descriptor)


def live_location(path: Path) -> Path:
    """Where a path in a followed folder is now. Until the folder moves, it is spelled as the user did."""
    root = Path(*path.parts[: len(_DESCRIPTORS.parts) + 1])
    if (first_name := _FIRST_NAMES.get(root)) is None:
        return path
    with contextlib.suppress(OSError):
        if root.samefile(first_name):
            return first_name / path.relative_to(root)
    return (root.resolve() if root.resolve().exists() else first_name) / path.relative_to(root)
