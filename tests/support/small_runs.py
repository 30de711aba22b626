"""Runs the manual's and the examples' code as it is written, but on smaller budgets.

python small_runs.py SCRIPT STEPS
"""

import contextlib
import functools
import runpy
import sys
from unittest import mock

import repertory


@contextlib.contextmanager
def limited(steps=None, eval_every=None, **limits):
    """Puts upper limits on the settings of every run, whether a command or Python starts it.

    `steps` and `eval_every` also replace the defaults. The other limits apply only to settings that are
    given. A resume may go on to twice `steps`.
    """

    def lower(settings, limits):
        given = {name: limit for name, limit in limits.items() if limit and settings.get(name) is not None}
        return settings | {name: limit for name, limit in given.items() if float(settings[name]) > limit}

    def start(function, *arguments, **settings):
        budget = {"steps": None if "epochs" in settings else steps}
        budget["eval_every"] = eval_every or (steps and steps // 2)
        settings = {name: value for name, value in budget.items() if value} | settings
        return function(*arguments, **lower(settings, budget | limits))

    def resume(function, *arguments, **settings):
        return function(*arguments, **lower(settings, {"steps": steps and 2 * steps}))

    with contextlib.ExitStack() as stack:
        for name, wrapper in {"train": start, "sweep": start, "tune": start, "resume": resume}.items():
            replacement = functools.partial(wrapper, getattr(repertory, name))
            stack.enter_context(mock.patch.object(repertory, name, replacement))
        yield


def run_script(file):
    """Runs a file as `python FILE` would, in this process. Returns its globals."""
    with mock.patch.object(sys, "path", list(sys.path)):
        return runpy.run_path(str(file), run_name="__main__")


if __name__ == "__main__":
    with limited(steps=int(sys.argv[2])):
        run_script(sys.argv[1])
