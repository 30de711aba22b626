"""Writes a run's metrics as TensorBoard events."""

import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter


class EventFile:
    """Writes records directly: tensorboardX's SummaryWriter would add a thread, a queue and an exit hook."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._writer = RecordWriter(
            str(folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}")
        )
        self._write(file_version="brain.Event:2")

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(step=step, summary=Summary(value=values))

    def forget_after(self, step: int) -> None:
        """Makes TensorBoard hide the points after `step`, which a return to a checkpoint has undone."""
        for _ in range(2):  # TensorBoard takes a run's first START for its beginning, and hides nothing then.
            self._write(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def close(self) -> None:
        self._writer.close()

    def _write(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()
