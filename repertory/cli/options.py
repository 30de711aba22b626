"""The arguments, flags and help text that several commands share."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import click
import pydantic

from repertory.cli.command import SettingOption
from repertory.core.errors import UsageError
from repertory.job import agent_lookup
from repertory.settings import fields, flags
from repertory.settings.run_settings import RunSettings

Decorator = Callable[[Any], Any]

AGENT_HELP = {
    "AGENT is one of": {
        "NAME": "a built-in agent from the list below",
        "file.py:factory": "your own agent's factory, in a file",
        "module:factory": "your own agent's factory, in an importable module",
        "AGENT+NAME": "an agent with a built-in add-on, as in dqn+rnd",
        "AGENT+file.py:factory": "an agent with your own add-on, as in sac+file.py:factory",
    },
    "Agents": agent_lookup.AGENTS,
    "Add-ons": agent_lookup.ADD_ONS,
}
ENV_HELP = {
    "ENV is one of": {
        "Id": "a Gymnasium id, such as CartPole-v1",
        "module:Id": "an id that the module registers when it is imported",
        "envpool/Id": "an EnvPool task, which runs as one vector environment",
        "gymnax/Id": "a JAX environment; brax/id and playground/Id work too",
        "file.py:factory": "a function or class, in a file, that makes one environment or num_envs of them",
        "module:factory": "the same, in an importable module, such as mpe2.simple_spread_v3:parallel_env",
    }
}
RUN_FOLDER_HELP = {"Arguments": {"DIR": "a run folder"}}


def converted_to(hint: Any, expected: str) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """A click callback that reads a flag's value by the same rules as a setting annotated with `hint`."""

    def convert(context: click.Context, parameter: click.Parameter, text: Any) -> Any:
        try:
            return None if text is None else fields.convert("", hint, text)
        except UsageError as error:
            raise click.BadParameter(f"should be {expected}, not {text!r}", context, parameter) from error

    return convert


def whole_number(
    flag: str, least: int, help: str, default: int | None = None, required: bool = False
) -> Decorator:
    """A flag that takes a count, which may be written as 1e5."""
    hint, expected = Annotated[int, pydantic.Field(ge=least)], f"a whole number of at least {least}"
    return click.option(
        flag,
        metavar="N",
        type=str,
        **({"required": True} if required else {"default": default}),  # type: ignore[arg-type]
        callback=converted_to(hint, expected),
        help=help if default is None else f"{help} (default: {default})",
    )


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the flags that were not typed, so that they do not override a settings file or a preset."""
    return {name: value for name, value in values.items() if value not in (None, ())}


def _combined(*decorators: Decorator) -> Decorator:
    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def run_settings(show_defaults: bool = True) -> Decorator:
    return _combined(
        click.option("--config", metavar="FILE", help="a TOML settings file, which flags override"),
        click.option(
            "--callback",
            metavar="FUNCTION",
            help="file.py:function or module:function, which is called with each line of metrics",
        ),
        *(
            click.option(each.flag, cls=SettingOption, field=each, show_default=show_defaults)
            for each in flags.describe(RunSettings())
        ),
    )


new_run = _combined(
    click.argument("agent"),
    click.argument("env"),
    click.option("--out", metavar="DIR", help="the run folder (default: a new folder under runs/)"),
    run_settings(),
)
replacement_env = click.option(
    "--env",
    metavar="ENV",
    help="a Gymnasium id, module:Id or file.py:factory, if the run's environment cannot be found by name",
)
trust = click.option(
    "--trust",
    is_flag=True,
    default=None,
    help="allow importing the code that a run folder names, and mark the folder as trusted",
)
saved_policy = _combined(
    click.argument("out", metavar="DIR", type=Path),
    click.option("--best", is_flag=True, help="use the policy with the best evaluation, not the last policy"),
    click.option(
        "--player", metavar="NAME", help="in a multi-agent environment, the agent whose policy to use"
    ),
    click.option(
        "--agent",
        metavar="AGENT",
        help="your own agent's factory; needed for inspect, ONNX, and a policy with no usable JAX export",
    ),
)


def evaluation(episodes: int) -> Decorator:
    """The flags of a command that runs a saved policy in its environment."""
    return _combined(
        saved_policy,
        trust,
        whole_number("--episodes", 1, "number of episodes", default=episodes),
        whole_number("--seed", 0, "the seed of the environments and of sampled actions", default=0),
        click.option("--sample", is_flag=True, help="sample actions as in training, not greedily"),
        whole_number("--max-steps", 1, "truncate episodes after this many steps (default: as in the run)"),
        click.option(
            "--env", metavar="ENV", help="another environment, or the run's own if it cannot be found by name"
        ),
        click.option(
            "--env-kwargs",
            metavar="JSON",
            help="arguments for the environment (default: the run's, unless --env is another one)",
        ),
        click.option(
            "--wrapper", metavar="SPEC", multiple=True, help="wrappers that replace the run's, or none"
        ),
        click.option(
            "--opponent",
            metavar="random|DIR",
            help="in a two-player game, the opponent to play from both seats",
        ),
    )
