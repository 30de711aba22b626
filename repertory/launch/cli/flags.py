"""Parsing a command's flags, with errors that name the nearest right one."""

import argparse
import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import pydantic

from repertory.core.errors import UsageError, suggest
from repertory.launch.settings import fields
from repertory.launch.settings.run_settings import RunSettings


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # So that -1e3 is a value, not a flag.

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def add_settings(parser: Any, settings: Any, prefix: str = "", defaults: bool = True) -> None:
    for name, hint in fields.hints(settings).items():
        default = getattr(settings, name)
        switch: dict[str, Any] = {"nargs": "?", "const": "true"} if isinstance(default, bool) else {}
        parser.add_argument(
            f"--{prefix}{name.replace('_', '-')}",
            dest=prefix + name,
            default=argparse.SUPPRESS,
            metavar="BOOL" if switch else "X",
            help=(fields.help_line(hint) + f" (default: {fields.spell(default)})" * defaults).replace(
                "%", "%%"
            ),
            **switch,
        )


def count(minimum: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        try:
            if (value := fields.convert("", int, text)) >= minimum:
                return value
        except UsageError:
            pass
        raise argparse.ArgumentTypeError(f"should be a whole number of at least {minimum}, not {text!r}")

    return convert


def seconds(text: str) -> float | None:
    with contextlib.suppress(UsageError):
        return fields.convert("", pydantic.PositiveFloat | None, text)
    raise argparse.ArgumentTypeError(f"should be a number above 0, or none, not {text!r}")


def parse_with_agent(parser: Parser, words: Sequence[str]) -> dict[str, Any]:
    """For a command whose first word is an agent, whose settings are flags too."""
    words = spell_out_switches(words)
    if agent := first_positional(words):
        from repertory.launch.lookup import agent_names, factories

        group = parser.add_argument_group("the agent's settings, before any preset for ENV")
        add_settings(group, factories.default_config(agent_names.find_agent(agent)), "agent.")
    else:
        parser.epilog = f"`{parser.prog} AGENT --help` also lists that agent's --agent.FIELD flags."
    return parse(parser, words)


def parse(parser: Parser, words: Sequence[str]) -> dict[str, Any]:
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


def spell_out_switches(words: Sequence[str]) -> list[str]:
    """A bare switch ahead of a positional word must not take it for its value."""
    names = [name for name, default in vars(RunSettings()).items() if isinstance(default, bool)]
    spelled = []
    for word, value in zip(words, [*words[1:], ""], strict=False):
        bare = word.startswith("--") and word[2:].replace("-", "_") in names
        valued = value.lower() in ("true", "false", "yes", "no", "on", "off", "0", "1")
        spelled.append(f"{word}=true" if bare and not valued else word)
    return spelled


def first_positional(words: Sequence[str]) -> str | None:
    """It decides which flags there are, so it is found first: the first word that is no flag's value."""
    for before, word in zip(["", *words], words, strict=False):
        if not word.startswith("-") and ("=" in before or not before.startswith("--") or before == "--help"):
            return word
    return None
