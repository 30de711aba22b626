"""Reads the limits that a container or a batch job puts on this process, under cgroup v1 or v2."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

ROOT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _own_groups(controller: str) -> Iterator[tuple[Path, str]]:
    """For v2 and for v1, the folder of all the groups and this process's place under it."""
    places = {}
    with contextlib.suppress(OSError, ValueError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            places.update(dict.fromkeys(controllers.split(","), place))
    yield ROOT, places.get("", "/")
    yield ROOT / controller, places.get(controller, "/")


def read(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in `files`, for this process's group and each parent that has them all.

    A limit may be on any of those groups. One that is not set reads "max", and is left out.
    """
    for root, place in _own_groups(controller):
        own = root / place.lstrip("/")
        for folder in (own, *own.parents[: len(own.parts) - len(root.parts)]):
            with contextlib.suppress(OSError, ValueError):
                yield [int(word) for file in files for word in (folder / file).read_text().split()]
