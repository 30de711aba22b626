"""`repertory eval`."""

import contextlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from repertory.cli import options
from repertory.cli.command import Command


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
@options.playing(episodes=100)
@click.option("--json", "as_json", is_flag=True, help="print the scores as one JSON object")
@click.option("--video", "file", metavar="FILE", type=Path, help="save the first episode as .gif or .mp4")
def command(as_json: bool, file: Path | None, **arguments: Any) -> None:
    """Score a run's policy."""
    from repertory.workflows import scoring, video

    with contextlib.redirect_stdout(sys.stderr):  # What the environment prints must not mix with the JSON.
        scores = video.film(file, **arguments) if file else scoring.score(**arguments)
    print(json.dumps(scores) if as_json else summary(scores))
