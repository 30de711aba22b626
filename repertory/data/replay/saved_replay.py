"""The replay in a checkpoint, which is read without the service that saved it, and Reverb's protobufs.

Reverb's own restore is not used. It would bring back old events and parameters, and silently override a
changed capacity or rate limiter.
"""

import io
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cramjam
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_SCHEMA = {
    "Calls": {"completed": (2, "int64")},
    "Limiter": {"inserts": (5, "Calls"), "samples": (6, "Calls")},
    "TableInfo": {"limiter": (5, "Limiter"), "size": (7, "int64"), "name": (8, "string")},
    "Tensor": {"content": (4, "bytes")},
    "Data": {"tensor": (1, "Tensor")},
    "Chunk": {"key": (1, "uint64"), "data": (5, "Data")},
    "Slice": {"chunk_key": (1, "uint64")},
    "Column": {"slice": (1, "Slice")},
    "Trajectory": {"column": (1, "Column")},
    "Time": {"seconds": (1, "int64"), "nanos": (2, "int32")},
    "Item": {
        "table": (2, "string"),
        "priority": (5, "double"),
        "inserted_at": (7, "Time"),
        "trajectory": (8, "Trajectory"),
    },
}


def _classes(*names: str) -> list[Any]:
    kinds: Any = descriptor_pb2.FieldDescriptorProto
    file, pool = descriptor_pb2.FileDescriptorProto(name="reverb.proto"), descriptor_pool.DescriptorPool()
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, (number, kind) in fields.items():
            field = message.field.add(name=name, number=number, label=kinds.LABEL_OPTIONAL)
            if kind in _SCHEMA:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool.Add(file)
    factory: Any = message_factory  # Its interface changed in protobuf 4.
    build = getattr(factory, "GetMessageClass", None) or factory.MessageFactory(pool).GetPrototype
    return [build(pool.FindMessageTypeByName(name)) for name in names]


TableInfo, Chunk, Item = _classes("TableInfo", "Chunk", "Item")


EXPERIENCE = "experience"  # The prefix of the experience table's name, on a server and in its files.
ITEMS, PRIORITIES = "items.npy", "priorities.npy"
_BLOCK_BYTES = 2**24
ITEMS_PER_WRITER = 48  # With 50 or more items unconfirmed, a Reverb writer logs a warning for every tenth.


def items_in_a_write(item_bytes: int) -> int:
    """How many items to copy at a time."""
    return max(1, _BLOCK_BYTES // item_bytes)


def block_size(item_bytes: int) -> int:
    """How many items to insert into a service at a time."""
    return min(ITEMS_PER_WRITER, items_in_a_write(item_bytes))


def write(
    folder: Path,
    places: np.ndarray,
    item_bytes: int,
    read: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
) -> None:
    """Saves the items at `places`, oldest first. `read` gives a few at a time, with their priorities."""
    priorities, size = np.empty(len(places)), items_in_a_write(item_bytes)
    folder.mkdir()
    with open(folder / ITEMS, "wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (len(places), item_bytes)}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, len(places), size):
            items, priorities[start : start + size] = read(places[start : start + size])
            file.write(items.data)
    np.save(folder / PRIORITIES, priorities)


class _Inflating(io.RawIOBase):
    """Decompresses a zlib stream as it is read."""

    def __init__(self, file: Any) -> None:
        self._file, self._zlib = file, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            packed = self._zlib.unconsumed_tail or self._file.read(2**16)
            data = self._zlib.decompress(packed, len(buffer))
            if data or not packed:
                buffer[: len(data)] = data
                return len(data)


def _records(path: Path, kind: Any) -> Iterator[Any]:
    """Yields the protobuf messages of a TFRecord file.

    A record is a length, a checksum, the bytes and another checksum. The checksums are skipped, because the
    manifest's SHA-256 already covers the file.
    """
    with open(path, "rb") as file:
        stream = io.BufferedReader(_Inflating(file), 2**20)
        while header := stream.read(12):
            yield kind.FromString(stream.read(struct.unpack_from("<Q", header)[0] + 4)[:-4])


def _reverb_items(folder: Path) -> list[tuple[int, float]]:
    """Each saved item's Reverb chunk key and priority, oldest first."""
    found = [
        (
            item.inserted_at.seconds,
            item.inserted_at.nanos,
            item.trajectory.column.slice.chunk_key,
            item.priority,
        )
        for item in _records(folder / "items.tfrecord", Item)
        if item.table.startswith(EXPERIENCE)
    ]
    return [(key, priority) for _, _, key, priority in sorted(found)]


def count(folder: Path) -> int:
    """How many items the saved replay holds."""
    return len(np.load(folder / PRIORITIES) if (folder / ITEMS).exists() else _reverb_items(folder))


def blocks(folder: Path, newest: int, item_bytes: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The `newest` items and their priorities, oldest first, a few at a time."""
    size = block_size(item_bytes)
    if (folder / ITEMS).exists():
        items, priorities = np.load(folder / ITEMS, mmap_mode="r"), np.load(folder / PRIORITIES)
        for start in range(len(items) - newest, len(items), size):
            yield np.array(items[start : start + size]), priorities[start : start + size]
        return
    listed = _reverb_items(folder)[-newest:]
    packed = {chunk.key: chunk.data.tensor.content for chunk in _records(folder / "chunks.tfrecord", Chunk)}
    for start in range(0, newest, size):
        keys, priorities = zip(*listed[start : start + size], strict=True)
        rows = [np.frombuffer(cramjam.snappy.decompress_raw(packed.pop(key)), np.uint8) for key in keys]
        yield np.array(rows), np.array(priorities)
