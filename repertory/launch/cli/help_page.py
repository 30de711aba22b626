"""The headings of a command's help."""

from collections.abc import Mapping
from typing import Any

import click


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
