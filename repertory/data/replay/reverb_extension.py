"""Reverb's C++ server and client: loaded without TensorFlow, and made to listen on Unix sockets only.

`import reverb` imports all of TensorFlow, which costs each node 2 s and 280 MB. The C++ extension needs only
TensorFlow's shared library. Reverb's Python wrappers also double the cost of writing, and fetch only one item
for each round trip. Bypassing them is safe because Reverb's version is pinned exactly.

Reverb listens at `[::]:PORT`, which is every interface, and has no option for another address. So two texts
in this process's loaded copy of its extension are replaced for a while. The file on disk is not changed.

- `[::]:` becomes `unix:` while a server starts. gRPC then listens on a socket named PORT, in the current
  folder.
- Reverb lets a client sample without gRPC if the client's address contains `[::1]`, and its process id is the
  server's. `[::1]` becomes the end of the address of one socket, which only the server's own process uses.
  Other clients must not pass that test, since a process in another container can have the same id.
"""

import contextlib
import ctypes
import functools
import importlib.util
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from repertory.core.errors import UsageError
from repertory.runtime import process_setup


def _folder(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    return Path(spec.origin).parent


def _load_extension() -> Any:
    # Use Reverb's own module name, so that an `import reverb`, before or after, shares this copy.
    name = "reverb.libpybind"
    if name not in sys.modules:
        process_setup.preload_libpython()
        ctypes.CDLL(str(_folder("tensorflow") / "libtensorflow_framework.so.2"))
        spec = importlib.util.spec_from_file_location(name, _folder("reverb") / "libpybind.so")
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


reverb = _load_extension()


# The "ports" of a server's two sockets: one for its own process, and one for all others.
OWN, SHARED = 1, 2
_EVERY_INTERFACE, _LOOPBACK = b"[::]:", b"[::1]"


def path_in(folder: str, port: int = SHARED) -> str:
    """The socket at which clients reach the server that listens in a folder."""
    return os.path.join(folder, str(port))


def _refusal(reason: str) -> UsageError:
    return UsageError(
        f"Reverb cannot be kept off the network, so it was not started: {reason}. "
        "Install dm-reverb 0.7.2 from PyPI, or use --launcher processes."
    )


@functools.cache
def _address_of(text: bytes) -> int:
    """Where a C string of the extension is in memory."""
    pass  # A launcher needs only `path_in`.

    contents, whole = Path(reverb.__file__).read_bytes(), b"\0" + text + b"\0"
    if contents.count(whole) == 1:
        info = (ctypes.c_size_t * 4)()  # A Dl_info, whose second field is the start of the library.
        if ctypes.CDLL(None).dladdr(ctypes.CDLL(reverb.__file__).PyInit_libpybind, info):
            start = info[1] + contents.find(whole)
            if ctypes.string_at(start, len(whole)) == whole:
                return start + 1
    raise _refusal(f"{reverb.__file__} does not hold the text {text.decode()} exactly once")


def _overwrite(original: bytes, text: bytes) -> None:
    assert len(text) == len(original)
    address, libc = _address_of(original), ctypes.CDLL(None, use_errno=True)
    offset, as_loaded = address % mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC
    pages = ctypes.c_void_p(address - offset), ctypes.c_size_t(offset + len(text))
    if libc.mprotect(*pages, as_loaded | mmap.PROT_WRITE):
        raise _refusal(f"this system does not let it be changed ({os.strerror(ctypes.get_errno())})")
    ctypes.memmove(address, text, len(text))
    libc.mprotect(*pages, as_loaded)


def check() -> None:
    """Raises UsageError if this Reverb cannot be made to listen on Unix sockets."""
    for text in (_EVERY_INTERFACE, _LOOPBACK):
        _overwrite(text, text)


@contextlib.contextmanager
def listening_in(folder: str) -> Iterator[None]:
    """A server that the block starts listens on a socket in `folder`.

    The whole process is in that folder meanwhile, so enter it before other threads use relative paths.
    """
    with contextlib.ExitStack() as stack:
        _overwrite(_EVERY_INTERFACE, b"unix:")
        stack.callback(_overwrite, _EVERY_INTERFACE, _EVERY_INTERFACE)
        before = os.open(".", os.O_PATH)
        stack.callback(os.close, before)
        os.chdir(folder)
        stack.callback(os.fchdir, before)
        yield


def allow_direct_sampling(is_allowed: bool) -> None:
    """Sets whether clients of the socket OWN sample without gRPC, in the place of those of `[::1]`."""
    _overwrite(_LOOPBACK, f"unix:{OWN}".encode()[-len(_LOOPBACK) :] if is_allowed else _LOOPBACK)
