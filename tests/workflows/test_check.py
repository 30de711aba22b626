"""Faults in a user's loss: those that tracing finds, and those that `repertory check` does."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import repertory
from repertory import cli
from repertory.agents import dqn
from repertory.core import Report


def with_loss(change):
    def loss(config, net, target, batch, key):
        return change(*dqn.q_loss(config, net, target, batch, key), target.q(batch.obs[:, 0]))

    return functools.partial(dqn.make_agent, loss=loss)


def with_batch(change):
    def loss(config, net, target, batch, key):
        return dqn.q_loss(config, net, target, change(batch), key)

    return functools.partial(dqn.make_agent, loss=loss)


flipped = with_batch(lambda batch: batch._replace(reward=-batch.reward))
unmasked = with_batch(lambda batch: batch._replace(terminal=jnp.zeros_like(batch.terminal)))
myopic = with_batch(
    lambda batch: batch._replace(reward=batch.reward.at[:, 1:].set(0), terminal=jnp.ones_like(batch.terminal))
)
# A window's last row cannot show that an episode ends there, so the step before it is its last.
truncating = with_batch(
    lambda batch: jax.tree.map(lambda leaf: leaf[:, :-1], batch._replace(carry=()))._replace(
        terminal=batch.terminal[:, :-1] | batch.first[:, 2:]
    )
)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda loss, report, q: (loss.mean(), report), r"has shape \(\)"),
        (lambda loss, report, q: (loss > 0, report), "gives bool"),
        (lambda loss, report, q: loss, "must return"),
        (lambda loss, report, q: (loss, Report(report.error)), "gives a Report whose metrics are no dict"),
        (lambda loss, report, q: (jax.lax.stop_gradient(loss), report), "reaches no parameter of 'q'"),
        (lambda loss, report, q: (q[:, 0] ** 2, report), "reaches no parameter of 'q'"),
    ],
)
def test_a_loss_that_breaks_the_contract_is_named_before_anything_starts(change, message, tmp_path):
    with pytest.raises(ValueError, match=f"The loss 'q' {message}"):
        repertory.train(with_loss(change), "CartPole-v1", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def check(capsys, *words):
    status = cli.main(["check", *words])
    lines = re.findall(r"(?m)^(ok|FAIL|skip) +([\w ]+)", capsys.readouterr().out)
    assert len(lines) == 6 and status == any(verdict == "FAIL" for verdict, _ in lines)
    return {name: verdict for verdict, name in lines if verdict != "ok"}


@pytest.mark.parametrize(
    ("fault", "failing"),
    [
        pytest.param(
            "flipped",
            ["immediate reward", "credit over steps", "terminations", "time limits"],
            marks=pytest.mark.slow,
        ),
        pytest.param("myopic", ["credit over steps", "time limits"], marks=pytest.mark.slow),
        pytest.param("unmasked", ["terminations"], marks=pytest.mark.slow),
        ("truncating", ["time limits"]),
    ],
)
def test_check_names_just_the_abilities_that_a_planted_fault_breaks(fault, failing, capsys):
    verdicts = check(capsys, f"{__file__}:{fault}", "--agent.hidden", "32")
    assert [name for name, verdict in verdicts.items() if verdict == "FAIL"] == failing


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "skipped"),
    [
        ("a2c --agent.memory lstm", []),
        ("bc --agent.hidden 32", ["memory"]),
        ("td3+her --agent.hidden 32,32 --agent.learning-rate 1e-3 --agent.batch 64", ["memory"]),
    ],
)
def test_check_passes_sound_agents(words, skipped, capsys):
    assert check(capsys, *words.split()) == dict.fromkeys(skipped, "skip")


def test_a_typo_in_a_loss_is_shown_by_its_line_before_anything_starts(tmp_path):
    with pytest.raises(
        ValueError, match=r"update fails. AttributeError: .*sume.*test_check.py, line"
    ) as raised:
        repertory.train(with_loss(lambda loss, report, q: q.sume()), "CartPole-v1", out=tmp_path / "run")
    assert len(str(raised.value).splitlines()) < 10 and not (tmp_path / "run").exists()
