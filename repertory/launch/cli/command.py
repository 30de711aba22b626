"""The click command class that every subcommand uses: its rules for flags, its errors and its help.

The command line uses click and not tyro, because tyro cannot accept a switch both bare and with a value, and
it exits with errors of several lines.
"""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import click

from repertory.core.errors import UsageError, suggest
from repertory.launch.settings import flags

_BOOLEANS = ("true", "false", "yes", "no", "on", "off", "0", "1")
_HELP = ("-h", "--help")


class SettingOption(click.Option):
    """The flag of a settings field. Its value stays text, which `settings/fields.py` converts later."""

    def __init__(self, declarations: Sequence[str], *, described: flags.Flag, **attributes: Any) -> None:
        super().__init__(declarations, **attributes)
        self.described = described


class _Words(NamedTuple):
    """A command line, split into what click parses and the flags that the command does not declare.

    Attributes:
        declared: positional words, and the command's own flags as `--flag` or `--flag=value`.
        undeclared: the other flags in order, each with its value, or None if it was given bare.
    """

    declared: list[str]
    undeclared: list[tuple[str, str | None]]


def _is_flag(word: str) -> bool:
    """A negative number is a value. So is text with one leading hyphen and a space in it."""
    return word.startswith("--") or (bool(re.match(r"-(?!\.?\d).", word)) and " " not in word)


def _setting_row(flag: flags.Flag, show_default: bool = True) -> tuple[str, str]:
    default = f" (default: {flag.default})" if show_default else ""
    return f"{flag.flag} {flag.value_name}", f"{flag.help}{default}".strip()


def _agent_flags(agent: str) -> list[flags.Flag]:
    """This imports the agent's module, and with it JAX."""
    from repertory.launch.lookup import agent_names, factories

    return flags.describe(factories.default_config(agent_names.find_agent(agent)), "agent.")


class Command(click.Command):
    """A click command that also accepts underscores for hyphens, bare switches and an agent's settings.

    Args:
        usage: what follows the command's name in the usage line.
        lists: tables that the help shows above the flags, each under its heading.
        takes_agent_flags: whether the command accepts `--agent.FIELD`. If it has an AGENT argument, those
            flags are checked against that agent's settings. Otherwise the command must check them.
        shows_defaults: whether the help gives the defaults of the run's settings.
    """

    def __init__(
        self,
        name: str,
        *,
        usage: str = "[flags]",
        lists: Mapping[str, Mapping[str, str]] | None = None,
        takes_agent_flags: bool = False,
        shows_defaults: bool = True,
        **attributes: Any,
    ) -> None:
        super().__init__(name, add_help_option=False, **attributes)
        self._usage, self._lists = usage, lists or {}
        self._takes_agent_flags, self._shows_defaults = takes_agent_flags, shows_defaults
        self._options = {each.opts[0]: each for each in self.params if isinstance(each, click.Option)}
        self._has_agent_argument = any(
            isinstance(each, click.Argument) and each.name == "agent" for each in self.params
        )
        self._program = f"repertory {self.name}" if self.name else "repertory"

    def run(self, words: Sequence[str], set_up: contextlib.AbstractContextManager[Any]) -> None:
        """Parses the words, and then prints the help or calls the command's function.

        `set_up` is entered before an agent is imported or the function is called, and not otherwise.
        """
        wants_help = any(word in _HELP for word in words)
        declared, undeclared = self._split(words, wants_help)
        context, problem = self._parse(declared)
        agent = context.params.get("agent") if self._has_agent_argument else None
        with contextlib.ExitStack() as stack:
            agent_flags = None
            if isinstance(agent, str):
                stack.enter_context(set_up)
                agent_flags = _agent_flags(agent)
            agent_settings = self._agent_settings(undeclared, agent_flags, wants_help)
            if wants_help:
                print(self._help_page(agent_flags))
                raise SystemExit(0)
            if problem:
                raise self._error(problem)
            if agent_flags is None:
                stack.enter_context(set_up)
            assert self.callback is not None
            self.callback(**context.params, **agent_settings)

    def _split(self, words: Sequence[str], wants_help: bool) -> _Words:
        """Joins each flag to its value, and spells a bare switch as `--flag=true`.

        Without this step, click would take any next word as a flag's value, even another flag.
        """
        split, remaining = _Words([], []), list(words)
        while remaining:
            word = remaining.pop(0)
            if not _is_flag(word):
                split.declared.append(word)
                continue
            if word in _HELP:
                continue
            typed, equals, text = word.partition("=")
            flag, value = typed.replace("_", "-"), text if equals else None
            option = self._options.get(flag)
            takes_value = option is None or not option.is_flag
            if value is None and takes_value:
                following = remaining[0] if remaining and not _is_flag(remaining[0]) else None
                if isinstance(option, SettingOption) and option.described.is_switch:
                    value = remaining.pop(0) if (following or "").lower() in _BOOLEANS else "true"
                elif following is not None:
                    value = remaining.pop(0)
            if option is None:
                split.undeclared.append((typed, value))
            elif value is not None:
                split.declared.append(f"{flag}={value}")
            elif not takes_value:
                split.declared.append(flag)
            elif not wants_help:
                raise self._error(f"{flag} needs a value")
        return split

    def _parse(self, words: list[str]) -> tuple[click.Context, str]:
        """Returns click's complaint, if any, and does not raise it: a mistyped flag is reported first."""
        # Unknown flags are already set aside, so an "unknown option" here is a word such as -1.
        context = click.Context(self, info_name=self._program, ignore_unknown_options=True)
        try:
            self.parse_args(context, words)
        except click.exceptions.Exit as stop:  # From --version.
            raise SystemExit(stop.exit_code) from None
        except click.BadParameter as error:
            assert error.param is not None
            is_option = isinstance(error.param, click.Option)
            name = error.param.opts[0] if is_option else error.param.human_readable_name
            is_missing = isinstance(error, click.MissingParameter)
            return context, f"This argument is required: {name}" if is_missing else f"{name} {error.message}"
        except click.UsageError as error:
            return context, error.format_message().rstrip(".")
        return context, ""

    def _agent_settings(
        self,
        undeclared: Sequence[tuple[str, str | None]],
        agent_flags: Sequence[flags.Flag] | None,
        wants_help: bool,
    ) -> dict[str, str]:
        """The `--agent.FIELD` flags as keyword arguments. Any other undeclared flag is refused."""
        known, settings = {each.flag: each for each in agent_flags or ()}, {}
        for typed, value in undeclared:
            flag = typed.replace("_", "-")
            if flag in known:
                if value is None and not (known[flag].is_switch or wants_help):
                    raise self._error(f"{flag} needs a value")
                name = known[flag].setting
            elif self._takes_agent_flags and agent_flags is None and flag.startswith("--agent."):
                name = flag.removeprefix("--")
            else:
                near = f"--agent.{flag[2:]}" if f"--agent.{flag[2:]}" in known else flag
                raise UsageError(f"Unknown flag {typed}. {suggest(near, [*_HELP, *self._options, *known])}")
            settings[name] = "true" if value is None else value
        return settings

    def _error(self, problem: str) -> UsageError:
        return UsageError(f"{problem}. See `{self._program} --help`.")

    def _help_page(self, agent_flags: Sequence[flags.Flag] | None) -> str:
        sections = {heading: list(rows.items()) for heading, rows in self._lists.items()}
        sections["Flags"] = [(", ".join(_HELP), "show this help and exit")]
        for flag, option in self._options.items():
            if isinstance(option, SettingOption):
                row = _setting_row(option.described, self._shows_defaults)
                sections.setdefault(option.described.group, []).append(row)
            else:
                default = f" (default: {option.default})" if option.show_default else ""
                sections["Flags"].append(
                    (f"{flag} {option.metavar or ''}".strip(), f"{option.help}{default}")
                )
        if agent_flags:
            heading = "The agent's settings (a preset for ENV may change these defaults)"
            sections[heading] = [_setting_row(each) for each in agent_flags]
        page = click.HelpFormatter(max_width=120)
        page.write_usage(self._program, self._usage)
        page.write_paragraph()
        page.write_text(" ".join((self.help or "").split()))
        for heading, rows in sections.items():
            with page.section(heading):
                page.write_dl(rows)
        if self._has_agent_argument and agent_flags is None:
            page.write_paragraph()
            page.write_text(f"`{self._program} AGENT --help` also lists that agent's --agent.FIELD flags.")
        if self.epilog:
            page.write_paragraph()
            page.write_text(self.epilog)
        return page.getvalue().rstrip()
