"""The `repertory` command."""

import argparse
import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import repertory
from repertory.core.errors import UsageError, suggest
from repertory.launch import compile_cache, fields
from repertory.launch.outcome import RunFailed
from repertory.launch.settings import RunSettings

_AGENT = "a built-in agent's name, file.py:factory or module:factory"
_ENV = "a Gymnasium id, module:Id or file.py:factory"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # So that -1e3 is a value, not a flag.

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def _add_settings(parser: Any, settings: Any, prefix: str = "") -> None:
    for name, hint in fields.hints(settings).items():
        default = getattr(settings, name)
        switch: dict[str, Any] = {"nargs": "?", "const": "true"} if isinstance(default, bool) else {}
        parser.add_argument(
            f"--{prefix}{name.replace('_', '-')}",
            dest=prefix + name,
            default=argparse.SUPPRESS,
            metavar="BOOL" if switch else "X",
            help=fields.help_line(hint, default).replace("%", "%%"),
            **switch,
        )


def _count(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if (value := fields.convert("", int, text)) >= minimum:
                return value
        except UsageError:
            pass
        raise argparse.ArgumentTypeError(f"should be a whole number of at least {minimum}, not {text!r}")

    return parse


def _parse(parser: _Parser, words: Sequence[str]) -> dict[str, Any]:
    """Refuses an unknown flag by naming the nearest known one."""
    known = [flag for action in parser._actions for flag in action.option_strings]
    spelled = []
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            name = flag.replace("_", "-")
            if name not in known:
                near = f"--agent.{name[2:]}" if f"--agent.{name[2:]}" in known else name
                raise UsageError(f"Unknown flag {flag}. {suggest(near, known)}")
            word = name + equals + value
        spelled.append(word)
    return vars(parser.parse_args(spelled))


def _agent_word(words: Sequence[str]) -> str | None:
    """AGENT decides which flags there are, so it is found first: the first word that is no flag's value."""
    for before, word in zip(["", *words], words, strict=False):
        if not word.startswith("-") and ("=" in before or not before.startswith("--") or before == "--help"):
            return word
    return None


def _train(words: Sequence[str]) -> None:
    """Train an agent."""
    parser = _Parser(prog="repertory train", usage="%(prog)s AGENT ENV [flags]", description=_train.__doc__)
    parser.add_argument("agent", metavar="AGENT", help=_AGENT)
    parser.add_argument("env", metavar="ENV", help=_ENV)
    parser.add_argument("--out", metavar="DIR", help="the run folder (default: a new one under runs)")
    parser.add_argument("--config", metavar="FILE", help="a TOML settings file, which flags override")
    _add_settings(parser, RunSettings())
    # A bare switch ahead of AGENT must not take it for its value.
    switches = ("--debug", "--replay-process", "--replay_process")
    after = [*words[1:], ""]
    words = [
        f"{word}=true" if word in switches and value.lower() not in ("true", "false") else word
        for word, value in zip(words, after, strict=False)
    ]
    if agent := _agent_word(words):
        from repertory.launch import lookup

        group = parser.add_argument_group("the agent's settings, before any preset for ENV")
        _add_settings(group, lookup.default_config(lookup.find_agent(agent)), "agent.")
    else:
        parser.epilog = "`repertory train AGENT --help` also lists that agent's --agent.FIELD flags."
    repertory.train(**_parse(parser, words))


def _eval(words: Sequence[str]) -> None:
    """Score a run's policy."""
    parser = _Parser(prog="repertory eval", description=_eval.__doc__)
    parser.add_argument("out", metavar="DIR", type=Path, help="a run folder")
    parser.add_argument("--episodes", metavar="N", type=_count(1), default=100, help="(default: 100)")
    parser.add_argument("--seed", metavar="S", type=_count(0), default=0, help="(default: 0)")
    parser.add_argument("--sample", action="store_true", help="explore, where the default is to act greedily")
    parser.add_argument(
        "--max-steps", metavar="N", type=_count(1), help="cut episodes here (default: as the run)"
    )
    parser.add_argument("--env", help=f"{_ENV}, if the run's cannot be found by name")
    parser.add_argument(
        "--agent", help="a custom agent's factory, if JAX can no longer read the saved function"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = _parse(parser, words)
    as_json = options.pop("json")
    from repertory.launch import scoring

    with contextlib.redirect_stdout(sys.stderr):  # Whatever the environment prints must not spoil the JSON.
        scores = scoring.score(**options)
    capped = f" {scores['capped']} were cut short: see --max-steps." if scores["capped"] else ""
    line = "Return {mean_return:.2f} +/- {std_return:.2f} over {episodes} episodes.".format(**scores)
    print(json.dumps(scores) if as_json else line + capped)


_COMMANDS = {"train": _train, "eval": _eval}


def _dispatch(words: Sequence[str]) -> None:
    if words and words[0] in _COMMANDS:
        return _COMMANDS[words[0]](words[1:])
    if words and not words[0].startswith("-"):
        raise UsageError(f"Unknown command {words[0]!r}. {suggest(words[0], _COMMANDS)}")
    parser = _Parser(prog="repertory", description="Distributed actor-learner reinforcement learning on JAX.")
    parser.add_argument("--version", action="version", version=f"repertory {repertory.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        commands.add_parser(name, help=command.__doc__)
    _parse(parser, words)


def main(words: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status."""
    if words is None:  # The process is ours, and JAX has not read its environment yet.
        os.environ.update(compile_cache.environment())
    try:
        _dispatch(sys.argv[1:] if words is None else words)
    except (UsageError, RunFailed) as error:
        print(f"repertory: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    return 0
