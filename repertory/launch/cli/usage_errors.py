"""Turns click's complaints about a command line into errors of one line."""

import contextlib
from collections.abc import Iterator

import click

from repertory.core.errors import UsageError, suggest


@contextlib.contextmanager
def in_one_line(ctx: click.Context) -> Iterator[None]:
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
