"""`repertory eval --video`: the first episode as a GIF or an MP4, with no display."""

import dataclasses
import importlib.util
import inspect
import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration

from repertory.core.errors import UsageError
from repertory.envs.adapters import LibraryFactory
from repertory.envs.adapters.pettingzoo import Game
from repertory.envs.maker import EnvMaker
from repertory.envs.vector_batch import VectorEpisodes
from repertory.envs.vector_envs import OneOfBatch, jax_env_behind
from repertory.envs.wrappers import Watched
from repertory.runtime import file_io, files
from repertory.runtime.user_code import as_usage_error
from repertory.workflows import scoring

# Browsers slow down a GIF with a higher frame rate, and all of its frames are held in memory.
_GIF_RATE, _MOST_GIF_FRAMES = 25, 1500


class _Gif:
    def __init__(self, rate: float) -> None:
        self._every, self._seen = max(1, round(rate / _GIF_RATE)), 0
        self._milliseconds = 1000 * self._every / rate
        self._frames: list[Any] = []

    def add(self, frame: np.ndarray) -> None:
        from PIL import Image

        if self._seen % self._every == 0 and len(self._frames) < _MOST_GIF_FRAMES:
            self._frames.append(Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE))
        self._seen += 1

    def finish(self) -> bytes:
        (first, *rest), data = self._frames, io.BytesIO()
        first.save(data, "GIF", save_all=True, append_images=rest, duration=self._milliseconds, loop=0)
        return data.getvalue()


class _Mp4:
    def __init__(self, rate: float) -> None:
        import av

        self._data, self._convert = io.BytesIO(), av.VideoFrame.from_ndarray
        self._container = av.open(self._data, "w", format="mp4")
        self._stream: Any = self._container.add_stream("libx264", rate=max(1, round(rate)))

    def add(self, frame: np.ndarray) -> None:
        # H.264 needs even sides.
        frame = np.pad(frame, [(0, len(frame) % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
        if not (codec := self._stream.codec_context).is_open:
            codec.height, codec.width = frame.shape[:2]
        self._container.mux(self._stream.encode(self._convert(frame, format="rgb24")))

    def finish(self) -> bytes:
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._data.getvalue()


_KINDS: dict[str, Any] = {".gif": (_Gif, "PIL"), ".mp4": (_Mp4, "av")}


class _Camera:
    """Films the first episode of an environment. It is a Watcher."""

    def __init__(self, env: Any, kind: Any) -> None:
        self._env, self._episodes = env, 0
        self.film = kind(getattr(env, "metadata", {}).get("render_fps") or 30)

    def add_frame(self, is_reset: bool) -> None:
        self._episodes += is_reset
        if self._episodes == 1:
            with as_usage_error("Cannot render the environment"):
                frame: Any = self._env.render()
            if not (isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.shape[2] >= 3):
                raise UsageError("The environment renders no image. It needs render_mode='rgb_array'.")
            self.film.add(np.ascontiguousarray(frame[..., :3], np.uint8))

    def begin(self, observation: Any) -> None:
        self.add_frame(is_reset=True)

    def act(self, action: Any) -> None:
        """An action shows in the next frame."""

    def observe(self, observation: Any, *outcome: Any) -> None:
        self.add_frame(is_reset=False)


def _rendering(make_env: EnvMaker) -> EnvMaker:
    """Passes `render_mode="rgb_array"` if the factory takes it. Otherwise the factory must set it."""
    source = make_env.source
    if not isinstance(source, Registration):
        parameters = inspect.signature(source).parameters
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        # The JAX libraries' factories take any keyword, and would fail on this one.
        if "render_mode" not in parameters and (isinstance(source, LibraryFactory) or not takes_any):
            return make_env
    return dataclasses.replace(make_env, kwargs={**make_env.kwargs, "render_mode": "rgb_array"})


def film(file: Path, **how: Any) -> dict[str, Any]:
    """Scores a policy as `scoring.score` does, and writes its first episode to `file`."""
    if file.suffix.lower() not in _KINDS:
        raise UsageError(f"--video should end in .gif or .mp4, not {file.name!r}.")
    kind, module = _KINDS[file.suffix.lower()]
    if importlib.util.find_spec(module) is None:
        raise UsageError("--video needs the extra `video`: pip install '.[video]' in a clone.")
    files.check_output(file, file.suffix.lower(), "a video")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if os.name == "posix" and os.uname().sysname == "Linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
    filmed: list[_Camera] = []

    def wrap(env: Any, policy: Any) -> Any:
        if filmed:
            return env
        if isinstance(env, Game):
            filmed.append(_Camera(env.env, kind))
            env.watchers.append(lambda actions, turns: filmed[0].add_frame(is_reset=actions is None))
            return env
        if isinstance(env, VectorEpisodes):
            filmed.append(_Camera(OneOfBatch(env.member(0)), kind))
            env.watchers[0] = filmed[0]
            return env
        if (jax_env := jax_env_behind(env.unwrapped)) and not jax_env.render:
            raise UsageError(
                "--video can film a JAX environment only if it is Brax's or Playground's. If Gymnasium has "
                "the same task, give it as --env."
            )
        filmed.append(_Camera(env, kind))
        return Watched(env, filmed[0])

    scores = scoring.score(**how, wrap=wrap, adapt=_rendering)
    with files.writing_output(file):
        file_io.write(file, filmed[0].film.finish())
    return scores
