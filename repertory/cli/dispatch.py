"""The entry point: the click group of subcommands, their set-up of JAX, and the exit statuses."""

import atexit
import contextlib
import functools
import gc
import os
import sys
import traceback
from collections.abc import Iterator, Sequence

import click

import repertory
from repertory.cli import command, result_commands, training_commands
from repertory.cli.command import Command, CommandWithHeadings, hyphenated
from repertory.core.errors import UsageError, suggest
from repertory.launch.supervision import fork_server, signals
from repertory.runtime import console, machine, process_setup
from repertory.runtime.console import say
from repertory.store.result import RunFailed

_COMMANDS: dict[str, Command] = {
    str(command.name): command
    for command in (
        *(training_commands.train, training_commands.resume, training_commands.sweep, training_commands.tune),
        *(result_commands.evaluate, result_commands.inspect, result_commands.record),
        *(result_commands.report, result_commands.export, training_commands.check),
        *(training_commands.serve, training_commands.join, training_commands.replay),
        training_commands.doctor,
    )
}
# These commands may run a policy in this process.
_RUN_A_POLICY = {"train", "resume", "eval", "record", "check"}
# These commands may start nodes as child processes, as soon as they have checked their input.
_START_NODES = {"train", "resume"}
# These commands must work where JAX cannot be imported.
_WITHOUT_JAX = {"doctor", "replay"}


class _Group(CommandWithHeadings, click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with command.usage_errors_in_one_line(ctx):
            return super().parse_args(ctx, args)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in self.commands:
            raise UsageError(f"Unknown command {cmd_name!r}. {suggest(cmd_name, self.commands)}")
        return self.commands[cmd_name]


@click.group(
    cls=_Group,
    commands=_COMMANDS,
    invoke_without_command=True,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": hyphenated,
        "max_content_width": 120,
    },
    usage="COMMAND [flags]",
    lists={"Commands": {name: command.help or "" for name, command in _COMMANDS.items()}},
    epilog="`repertory COMMAND --help` lists a command's flags.",
)
@click.version_option(repertory.__version__, message="repertory %(version)s")
@click.pass_context
def _repertory(ctx: click.Context) -> None:
    """Distributed actor-learner reinforcement learning on JAX."""
    if ctx.invoked_subcommand is None:
        raise UsageError("This argument is required: COMMAND. See `repertory --help`.")


@contextlib.contextmanager
def _jax_set_up(name: str, owns_process: bool) -> Iterator[None]:
    """Configures JAX for a command. It must be entered before JAX opens a device."""
    with contextlib.ExitStack() as stack:
        if owns_process and name in _START_NODES:
            stack.enter_context(fork_server.running())
        if owns_process and name in _RUN_A_POLICY:
            from repertory.runtime import devices

            devices.call_directly()
            process_setup.keep_freed_memory()
        if name not in _WITHOUT_JAX:
            stack.enter_context(machine.accelerators_hidden())
        yield


def _dispatch(words: Sequence[str], owns_process: bool) -> None:
    """This avoids click's `main`, which turns Ctrl-C and any EOFError into its own `Abort`."""
    with contextlib.ExitStack() as stack:
        set_up_once = functools.cache(lambda name: stack.enter_context(_jax_set_up(name, owns_process)))
        try:
            with _repertory.make_context("repertory", list(words), obj=set_up_once) as ctx:
                _repertory.invoke(ctx)
        except click.exceptions.Exit as stop:
            raise SystemExit(stop.exit_code) from None


def _asks_to_debug(words: Sequence[str]) -> bool:
    return any(word.partition("=")[0] == "--debug" for word in words)


def _fill_closed_descriptors() -> None:
    """If the shell closed a standard stream, the next file opened would take its number, and its output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def main(words: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status. `--help` and `--version` raise SystemExit(0).

    Without `words`, it reads `sys.argv` and may change settings of the whole process.
    """
    if words is None:
        _fill_closed_descriptors()
        # JAX reads these variables when it is imported.
        os.environ.update(process_setup.compile_cache_environment())
        # Imports and tracing create many long-lived objects, which garbage collection would keep visiting.
        gc.set_threshold(20_000)
        atexit.register(gc.freeze)
    typed = sys.argv[1:] if words is None else words
    try:
        ending = signals.ending_the_process() if words is None else contextlib.nullcontext()
        with ending, console.command_as_caller():
            _dispatch(typed, owns_process=words is None)
    except (UsageError, RunFailed) as error:
        if error.__cause__ is not None and _asks_to_debug(typed):
            say("".join(traceback.format_exception(error.__cause__)).rstrip())
        say(f"repertory: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    return 0
