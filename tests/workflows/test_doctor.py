"""`repertory doctor`."""

import dataclasses

import pytest

from repertory import cli
from repertory.launch.registry import LAUNCHERS


@pytest.mark.slow
def test_doctor_says_what_works_and_how_to_get_the_rest(monkeypatch, capsys):
    monkeypatch.setitem(LAUNCHERS, "ray", dataclasses.replace(LAUNCHERS["ray"], packages=("not_installed",)))
    assert cli.main(["doctor"]) == 0
    said = capsys.readouterr().out
    assert "yes  launcher inline" in said and "no   launcher ray: it needs the extra `ray`" in said
    assert ("yes  launcher launchpad" in said) == LAUNCHERS["launchpad"].is_installed()
    monkeypatch.setenv("JAX_PLATFORMS", "nonsense")
    assert cli.main(["doctor"]) == 1 and "JAX fails" in capsys.readouterr().out
