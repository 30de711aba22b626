"""The click command class of every subcommand: the agent's flags, the help page and one-line errors.

The command line uses click and not tyro, because tyro cannot accept a switch both bare and with a value, and
it exits with errors of several lines.
"""

import collections
import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click

from repertory.core.errors import UsageError, suggest
from repertory.settings import flags


class CommandWithHeadings(click.Command):
    """A click command whose help lists each option under its `heading`, or else under "Flags".

    Args:
        usage: what follows the command's name in the usage line.
        lists: tables that the help shows above the flags, each under its heading.
    """

    def __init__(
        self, *, usage: str = "[flags]", lists: Mapping[str, Mapping[str, str]] | None = None, **others: Any
    ) -> None:
        super().__init__(**others)
        self._usage, self._lists = usage, lists or {}

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [self._usage]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = {heading: list(rows.items()) for heading, rows in self._lists.items()}
        sections["Flags"] = []
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                sections.setdefault(getattr(option, "heading", "Flags"), []).append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


@contextlib.contextmanager
def usage_errors_in_one_line(ctx: click.Context) -> Iterator[None]:
    try:
        yield
    except click.NoSuchOption as error:
        known = [flag for each in ctx.command.get_params(ctx) for flag in each.opts if flag.startswith("-")]
        typed, prefixed = error.option_name, f"--agent.{error.option_name[2:]}"
        hint = suggest(prefixed if prefixed in known else typed, known)
        raise UsageError(f"Unknown flag {typed}. {hint}") from None
    except click.UsageError as error:
        problem = error.format_message().rstrip(".")
        if isinstance(error, click.BadParameter) and (param := error.param):
            name = param.opts[0] if isinstance(param, click.Option) else param.human_readable_name
            is_missing = isinstance(error, click.MissingParameter)
            problem = f"This argument is required: {name}" if is_missing else f"{name} {error.message}"
        raise UsageError(f"{problem}. See `{ctx.command_path} --help`.") from None


_BOOLEANS = ("true", "false", "yes", "no", "on", "off", "0", "1")
# A flag that takes one of these has one value, where a user who repeats it may expect both to count.
_NAMES_ONE_THING = re.compile(r"JSON|FILE|DIR|ENV|AGENT|FUNCTION|NAME|HOST")
# Nobody expects two of these, and a script such as docker/train.sbatch puts its own before the user's.
_LAST_WINS = ("--out", "--key")
_AGENT_HEADING = "The agent's settings (a preset for ENV may change these defaults)"


class SettingOption(click.Option):
    """The flag of a settings field. Its value stays text, which `settings/fields.py` converts later."""

    def __init__(self, declarations: Sequence[str], field: flags.Flag, show_default: bool = True) -> None:
        help = f"{field.help} (default: {field.default})" if show_default else field.help
        # Click refuses to declare a name with a dot in it, so the real name is set afterwards.
        super().__init__([*declarations, "name"], metavar=field.value_name, multiple=field.repeats, help=help)
        self.name, self.is_switch, self.heading = field.setting, field.is_switch, field.group


def hyphenated(name: str) -> str:
    return name.replace("_", "-")


def _is_flag(word: str) -> bool:
    """A negative number is a value. So is text with one leading hyphen and a space in it."""
    return word.startswith("--") or (bool(re.match(r"-(?!\.?\d).", word)) and " " not in word)


def _as_object(text: str) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        return value if isinstance(value := json.loads(text), dict) else None
    return None


def _one_value(flag: str, values: Sequence[str], option: click.Option | None) -> str:
    """The value of a repeated flag. JSON objects are merged, and of numbers or choices the last one wins."""
    objects = [each for each in map(_as_object, values) if each is not None]
    if len(objects) == len(values):
        merged = dict(collections.ChainMap(*reversed(objects)))
        texts = {(key, json.dumps(value)) for each in objects for key, value in each.items()}
        for key, count in collections.Counter(key for key, _ in texts).items():
            if count > 1:
                raise UsageError(f"{flag} is repeated with different values for {key!r}, and takes only one.")
        return json.dumps(merged)
    names_one_thing = option and flag not in _LAST_WINS and _NAMES_ONE_THING.search(option.metavar or "")
    if len(set(values)) > 1 and (objects or names_one_thing):
        raise UsageError(f"{flag} takes one value, and is given {' and '.join(map(repr, values))}.")
    return values[-1]


def _agent_options(agent: str) -> list[SettingOption]:
    """This imports the agent's module, and with it JAX."""
    from repertory.job import agent_lookup

    fields = flags.describe(agent_lookup.default_config(agent_lookup.find_agent(agent)), "agent.")
    return [SettingOption([each.flag], each._replace(group=_AGENT_HEADING)) for each in fields]


class Command(CommandWithHeadings):
    """A subcommand. It calls `ctx.obj(name)`, which sets JAX up, before it imports an agent or runs.

    Args:
        takes_agent_flags: whether the command accepts `--agent.FIELD`. If it has an AGENT argument, those
            flags are checked against that agent's settings. Otherwise the command must check them.
    """

    def __init__(self, *, takes_agent_flags: bool = False, **others: Any) -> None:
        super().__init__(**others)
        self._takes_agent_flags = takes_agent_flags
        self._has_agent_argument = any(each.opts == ["agent"] for each in self.params)

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*super().get_params(ctx), *ctx.meta.get("agent_options", ())]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        typed, positional = self._pair_flags_with_values(ctx, args)
        if self._has_agent_argument and positional:
            ctx.obj(self.name)
            ctx.meta["agent_options"] = _agent_options(positional[0])
        typed = self._with_repeats_resolved(ctx, typed)
        if self._takes_agent_flags and "agent_options" not in ctx.meta:
            for word in [each for each in typed if each.startswith("--agent.")]:
                typed.remove(word)
                name, equals, value = word.removeprefix("--").partition("=")
                ctx.params[hyphenated(name)] = value if equals else "true"
        with usage_errors_in_one_line(ctx):
            wants_help = any(word in ctx.help_option_names for word in typed)
            typed = ["--help"] if wants_help else [self._with_explicit_value(ctx, word) for word in typed]
            return super().parse_args(ctx, [*typed, "--", *positional])

    def invoke(self, ctx: click.Context) -> Any:
        ctx.obj(self.name)
        return super().invoke(ctx)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self._has_agent_argument and "agent_options" not in ctx.meta:
            formatter.write_paragraph()
            formatter.write_text(f"`{ctx.command_path} AGENT --help` also lists its --agent.FIELD flags.")
        super().format_epilog(ctx, formatter)

    def _option(self, ctx: click.Context, word: str) -> click.Option | None:
        options = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        return next((each for each in options if hyphenated(word) in each.opts), None)

    def _pair_flags_with_values(self, ctx: click.Context, args: list[str]) -> tuple[list[str], list[str]]:
        """Returns the flags, each as `--flag` or `--flag=value`, and the positional words.

        Click cannot tell that `dqn` is the agent in `--debug dqn` or in `--agent.batch 5 dqn`. It gives a
        switch any word as its value, and it has no options for an agent that is not known yet.
        """
        typed, positional, remaining = [], [], list(args)
        while remaining:
            word = remaining.pop(0)
            if not _is_flag(word):
                positional.append(word)
                continue
            option = self._option(ctx, word)
            has_value = remaining and not (
                "=" in word or _is_flag(remaining[0]) or (option and option.is_flag)
            )
            if has_value and isinstance(option, SettingOption) and option.is_switch:
                has_value = remaining[0].lower() in _BOOLEANS
            typed.append(f"{word}={remaining.pop(0)}" if has_value else word)
        return typed, positional

    def _with_repeats_resolved(self, ctx: click.Context, typed: list[str]) -> list[str]:
        """Puts the whole value of each repeated flag into its last use, which is the one that click keeps."""
        places, resolved = collections.defaultdict[str, list[int]](list), list(typed)
        for place, word in enumerate(typed):
            if "=" in word:
                places[hyphenated(word.partition("=")[0])].append(place)
        for flag, repeats in places.items():
            if len(repeats) > 1 and not ((option := self._option(ctx, flag)) and option.multiple):
                value = _one_value(flag, [typed[place].partition("=")[2] for place in repeats], option)
                resolved[repeats[-1]] = f"{flag}={value}"
        return resolved

    def _with_explicit_value(self, ctx: click.Context, word: str) -> str:
        """Gives a bare switch its value. Click's `flag_value` would do so too, but it refuses `--flag=-1`."""
        if not re.match("--[^=]", word):  # Click would read -steps as -s -t -e -p -s.
            raise click.NoSuchOption(word.partition("=")[0])
        option = self._option(ctx, word)
        if isinstance(option, SettingOption) and option.is_switch:
            return f"{word}=true"
        if option and not option.is_flag:  # Click would take the next flag as its value.
            ctx.fail(f"{option.opts[0]} needs a value")
        return word
