"""The commands that read a run: eval, inspect, record, report and export."""

import contextlib
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

import repertory
from repertory.cli import options
from repertory.cli.command import Command
from repertory.core.errors import UsageError


def summary(scores: Mapping[str, Any]) -> str:
    """The scores as a sentence for the terminal."""
    capped = f" {scores['capped']} were cut short: see --max-steps." if scores["capped"] else ""
    success = f" Success rate {scores['success_rate']:.1%}." if "success_rate" in scores else ""
    returns = "Return {mean_return:.2f} +/- {std_return:.2f} over {episodes} episodes.".format(**scores)
    outcomes = (
        " Won {win_rate:.1%}, drew {draw_rate:.1%}, lost {loss_rate:.1%}.".format(**scores)
        if "opponent" in scores
        else ""
    )
    groups = scores.get("group_returns", {})
    by_group = "".join(f" {name}: {each:.2f}." for name, each in groups.items() if len(groups) > 1)
    return returns + by_group + outcomes + success + capped


@click.command("eval", cls=Command, usage="DIR [flags]", lists=options.RUN_FOLDER_HELP)
@options.evaluation(episodes=100)
@click.option("--json", "as_json", is_flag=True, help="print the scores as one JSON object")
@click.option("--video", "file", metavar="FILE", type=Path, help="save the first episode as .gif or .mp4")
def evaluate(as_json: bool, file: Path | None, **arguments: Any) -> None:
    """Evaluate a run's policy."""
    from repertory.workflows import scoring, video

    with contextlib.redirect_stdout(sys.stderr):  # What the environment prints must not mix with the JSON.
        scores = video.film(file, **arguments) if file else scoring.score(**arguments)
    print(json.dumps(scores) if as_json else summary(scores))


def _from_json(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except ValueError as error:
        raise click.BadParameter(f"should be JSON, not {text!r}", context, parameter) from error


@click.command("inspect", cls=Command, usage="DIR --observation JSON [flags]", lists=options.RUN_FOLDER_HELP)
@options.saved_policy
@click.option(
    "--observation",
    metavar="JSON",
    required=True,
    callback=_from_json,
    help="one observation, or several stacked",
)
@click.option("--mask", metavar="JSON", callback=_from_json, help="the action mask, if the policy takes one")
def inspect(
    out: Path, best: bool, agent: str | None, player: str | None, observation: Any, mask: Any
) -> None:
    """Print an agent's Q-values, values and action probabilities for an observation, as JSON."""
    import numpy as np

    from repertory.store import loaded_agent, saved_policy

    loaded, found = loaded_agent.LoadedAgent(saved_policy.choose(out, best), agent, player), {}
    for name in ("q_values", "values", "action_probabilities"):
        try:
            with contextlib.suppress(loaded_agent.Unavailable):
                numbers = getattr(loaded, name)(observation, mask=mask)
                found[name] = np.where(np.isfinite(numbers), numbers, None).tolist()  # type: ignore[call-overload]
        except ValueError as error:
            raise UsageError(str(error)) from error
    if not found:
        raise UsageError("This agent has no Q-values, no values and no action probabilities.")
    print(json.dumps(found))


@click.command("record", cls=Command, usage="DIR --out FILE.npz [flags]", lists=options.RUN_FOLDER_HELP)
@options.evaluation(episodes=25)
@click.option("--out", "file", metavar="FILE.npz", type=Path, required=True, help="the dataset to write")
@click.option(
    "--keep-info", metavar="KEY,...", help="keys of each step's info to record (default: the run's)"
)
@click.option("--overwrite", is_flag=True, help="replace that file if it exists")
def record(file: Path, **arguments: Any) -> None:
    """Record a policy's episodes as a dataset."""
    from repertory.workflows import record

    scores = record.record(file=file, **arguments)
    print(f"Wrote {scores['steps']:,} steps to {file}. {summary(scores)}")


@click.command(
    "report",
    cls=Command,
    usage="DIR [DIR ...] [flags]",
    lists={
        "Arguments": {
            "DIR": "a run folder, or a sweep's folder; runs in progress work too. Or a .csv of curves."
        }
    },
)
@click.argument("folders", metavar="DIR", type=Path, nargs=-1, required=True)
@click.option(
    "--out",
    metavar="FILE",
    type=Path,
    help="a .html, .svg, .pdf, .png or .csv file (default: DIR/report.html, or ./report.html for several)",
)
@click.option(
    "--metric",
    metavar="NAME",
    multiple=True,
    help="the metric to plot; repeat it for several (default: eval_return)",
)
@click.option(
    "--x",
    metavar="COUNT",
    help="the x axis: env_steps, updates or seconds (default: env_steps; updates offline)",
)
@click.option(
    "--label", metavar="TEXT", multiple=True, help="a group's name in the legend; give one for each, in order"
)
@click.option(
    "--scores",
    metavar="FILE.csv",
    type=Path,
    help="columns env, random and reference, by which several tasks are aggregated (Atari's are built in)",
)
def report(folders: Sequence[Path], **arguments: Any) -> None:
    """Write a report on one or more runs, as a web page, a figure or a table."""
    print(f"Wrote {repertory.report(list(folders), **arguments)}")


@click.command("export", cls=Command, usage="DIR --out FILE [flags]", lists=options.RUN_FOLDER_HELP)
@options.saved_policy
@click.option(
    "--out", "file", metavar="FILE", type=Path, required=True, help="FILE.onnx, or FILE.jax for jax.export"
)
def export(file: Path, **arguments: Any) -> None:
    """Export a run's greedy policy as one file for ONNX Runtime or JAX."""
    from repertory.workflows import export

    usage = export.write(file=file, **arguments)
    print(f"Wrote {file}. {usage}")
