"""Writes a run's metrics as TensorBoard events."""

import socket
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c


class EventFile:
    """Writes records directly: tensorboardX's writers add a thread, or wait for the disk at every flush."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self._file = open(folder / name, "wb")  # noqa: SIM115 (`close` closes it)
        self._write(file_version="brain.Event:2")

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(step=step, summary=Summary(value=values))

    def forget_after(self, step: int) -> None:
        """Makes TensorBoard hide the points after `step`, which a return to a checkpoint has undone."""
        for _ in range(2):  # TensorBoard takes a run's first START for its beginning, and hides nothing then.
            self._write(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def close(self) -> None:
        self._file.close()

    def _write(self, **fields: Any) -> None:
        event = Event(wall_time=time.time(), **fields).SerializeToString()
        for part in (struct.pack("<Q", len(event)), event):
            self._file.write(part + struct.pack("<I", masked_crc32c(part)))
        self._file.flush()
