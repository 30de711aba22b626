"""A Flax network, Linen or NNX, in the place of a haiku one."""

import functools

import envs
import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from gymnasium import spaces

import repertory
from repertory.agents import bootstrapped_dqn, dqn, r2d2, rnd
from repertory.core import Context, Network, Objective, Report, Task, Trainer, nets

X = np.float32([[1, 2], [3, 6], [5, 10], [7, 14]])


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.5)(x)
        return linen.Dense(2)(linen.Dropout(0.5, deterministic=not train)(linen.Dense(32)(x)))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.dropout = nnx.BatchNorm(2, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.hidden, self.output = nnx.Linear(2, 32, rngs=rngs), nnx.Linear(32, 2, rngs=rngs)

    def __call__(self, x):
        return self.output(self.dropout(self.hidden(self.norm(x))))


KINDS = {"linen": Linen, "nnx class": lambda: Nnx, "nnx module": lambda: Nnx(nnx.Rngs(0))}
every_kind = pytest.mark.parametrize("kind", KINDS)


def trainer_of(network):
    def loss(config, net, target, batch, key):
        return jnp.sum(net.f(batch) ** 2, 1), Report()

    return Trainer({"f": Network(network, X)}, {"f": Objective(loss, {"f": optax.sgd(0.01)})})


@pytest.mark.parametrize(
    "kind", [each if each == "nnx module" else pytest.param(each, marks=pytest.mark.slow) for each in KINDS]
)
def test_parameters_learn_batch_norm_keeps_its_statistics_and_dropout_is_only_for_training(kind):
    trainer, keys = trainer_of(KINDS[kind]()), [jax.random.PRNGKey(seed) for seed in range(2)]
    before = jax.jit(trainer.init)(keys[0])
    (after, report), (_, other) = (jax.jit(trainer.step)(before, X, Context(), key) for key in keys)
    (state,) = after.nets["f"].state.values()
    (mean,) = (value for name, value in state.items() if name.endswith("mean"))
    np.testing.assert_allclose(mean, [2, 4])  # Half-way from zero to the batch's mean.
    changed = jax.tree.map(lambda a, b: bool((a != b).any()), before.nets["f"].params, after.nets["f"].params)
    assert jax.tree.leaves(changed) == [True] * 6 and report.metrics["f/loss"] != other.metrics["f/loss"]
    np.testing.assert_array_equal(*(trainer.bind(after.nets, key).f(X) for key in (keys[0], None)))


@every_kind
def test_the_seed_decides_the_first_weights_unless_a_module_brings_its_own(kind):
    trainer = trainer_of(KINDS[kind]())
    first, second = (trainer.bind(trainer.init(jax.random.PRNGKey(seed)).nets).f(X) for seed in range(2))
    assert np.array_equal(first, second) == (kind == "nnx module")
    if kind == "nnx module":
        (module := KINDS[kind]()).eval()
        np.testing.assert_allclose(first, module(X), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "argument", "kind"),
    [
        (dqn, "network", "nnx class"),
        (bootstrapped_dqn, "network", "linen"),
        (bootstrapped_dqn, "network", "nnx class"),
        (r2d2, "body", "linen"),
    ],
)
def test_an_agent_that_wraps_its_network_takes_one_too(module, argument, kind):
    task = Task(observation_space=spaces.Box(-1, 1, (2,)), action_space=spaces.Discrete(2))
    agent, key = module.make_agent(task, **{argument: KINDS[kind]()}), jax.random.PRNGKey(0)
    params = agent.publish(jax.jit(agent.init)(key))
    assert any("flax" in name for name in params["q"].params)
    act = lambda: agent.policy.act(params, agent.policy.reset(4, key), X, Context(greedy=True), key)[0]  # noqa: E731
    assert jax.jit(act)().shape == (4,)


class ModeAsField(linen.Module):
    training: bool | None = True

    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=not self.training, momentum=0.5)(x)
        return linen.Dropout(0.5, deterministic=not self.training)(x)


class ModeAsEither(linen.Module):
    train: bool | None = True

    @linen.compact
    def __call__(self, x, train=None):
        return ModeAsField(linen.merge_param("train", self.train, train))(x)


class NnxModeAsAttribute(nnx.Module):
    def __init__(self, rngs):
        self.training, self.norm = True, nnx.BatchNorm(2, momentum=0.5, rngs=rngs)

    def __call__(self, x):
        return self.norm(x, use_running_average=not self.training)


@pytest.mark.parametrize(
    "network",
    [
        ModeAsField(),
        ModeAsField(False),
        ModeAsField(None),
        ModeAsEither(),
        ModeAsEither(None),
        linen.Sequential([ModeAsField(), linen.Dropout(0.5, deterministic=False)]),
        NnxModeAsAttribute,
    ],
    ids=["true", "false", "none", "merged field", "merged argument", "held", "nnx"],
)
def test_a_mode_that_is_a_field_follows_the_trainer(network):
    trainer, key = trainer_of(network), jax.random.PRNGKey(0)
    before = trainer.init(key)
    np.testing.assert_allclose(trainer.bind(before.nets, key).f(X), X, rtol=1e-4)
    learning = nets.Bound({"f": Network(network, X)}, before.nets, key, training=["f"])
    learning.f(X)
    (state,) = learning._variables["f"].state.values()
    np.testing.assert_allclose([value for name, value in state.items() if name.endswith("mean")], [[2, 4]])


class Sowing(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Dense(2)(x)
        self.sow("intermediates", "features", x)
        self.sow("losses", "all", x)
        self.sow("losses", "latest", x, reduce_fn=lambda old, new: new)
        return x


class NnxSowing(nnx.Module):
    def __init__(self, rngs):
        self.layer = nnx.Linear(2, 2, rngs=rngs)

    def __call__(self, x):
        self.sow(nnx.Intermediate, "features", x)
        self.sow(nnx.Cache, "other", x)
        return self.layer(x)


@pytest.mark.oldest
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("network", [Sowing(), NnxSowing], ids=["linen", "nnx"])
def test_what_a_module_sows_leaves_the_states_shapes_as_they_are(network):
    trainer, key = trainer_of(network), jax.random.PRNGKey(0)
    before = jax.eval_shape(trainer.init, key)
    after, _ = jax.eval_shape(trainer.step, before, np.tile(X, (2, 1)), Context(), key)
    assert jax.tree.map(jnp.shape, after.nets) == jax.tree.map(jnp.shape, before.nets)


class NnxWide(nnx.Module):
    def __init__(self, rngs):
        self.convolution = nnx.Conv(1, 20, (1,), rngs=rngs)
        self.wide, self.head = nnx.Linear(40, 48, rngs=rngs), nnx.Linear(48, 3, rngs=rngs)
        self.own = nnx.Linear(48, 48, dtype=jnp.float32, rngs=rngs)

    def __call__(self, x):
        return self.head(self.own(self.wide(self.convolution(x[..., None]).reshape(len(x), -1))))


class LinenWide(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Dense(48)(linen.Conv(20, (1,))(x[..., None]).reshape(len(x), -1))
        return linen.Dense(3)(linen.Dense(48, dtype=jnp.float32)(x))


@pytest.mark.oldest
@pytest.mark.parametrize("network", [LinenWide(), NnxWide], ids=["linen", "nnx"])
def test_bfloat16_reaches_wide_layers_that_have_no_dtype_of_their_own(network):
    trainer = trainer_of(network)
    variables = jax.eval_shape(trainer.init, jax.random.PRNGKey(0)).nets

    def products(precision):
        program = jax.make_jaxpr(lambda each: trainer.bind(each, None, Context(precision=precision)).f(X))
        kinds = ("conv_general_dilated", "dot_general")
        operations = [each for each in program(variables).eqns if each.primitive.name in kinds]
        return [each.invars[1].aval.dtype.name for each in operations]

    assert products("bfloat16") == ["bfloat16", "bfloat16", "float32", "float32"]
    assert products("float32") == ["float32"] * 4


TASK = Task(observation_space=spaces.Box(-1, 1, (2,)), action_space=spaces.Discrete(2))


@pytest.mark.oldest
@pytest.mark.parametrize(
    "factory", [bootstrapped_dqn.make_agent, functools.partial(rnd.add_on, dqn.make_agent(TASK))]
)
def test_copies_that_must_differ_refuse_a_built_module_and_take_its_class(factory):
    built = Nnx(nnx.Rngs(0))
    for network in (built, lambda x: nets.from_flax(built)(x)):
        with pytest.raises(ValueError, match=r"every copy would be the same.*from_flax"):
            factory(TASK, network=network)
    factory(TASK, network=Nnx)


@pytest.mark.slow
def test_an_ensembles_members_start_from_weights_of_their_own():
    agent = bootstrapped_dqn.make_agent(TASK, bootstrapped_dqn.Config(members=3, hidden=(2,)), network=Nnx)
    (params,) = jax.jit(lambda key: agent.init(key).nets["q"].params)(jax.random.PRNGKey(0)).values()
    assert len(np.unique(params["hidden.kernel"], axis=0)) == 3


def test_a_class_that_needs_more_than_rngs_is_refused_with_the_cure():
    with pytest.raises(ValueError, match=r"functools\.partial"):
        nets.from_flax(nnx.Linear)


class OnOneHot(linen.Module):
    @linen.compact
    def __call__(self, obs):
        return linen.Dense(2)(linen.relu(linen.Dense(32)(jax.nn.one_hot(obs, 6))))


@pytest.mark.slow
@pytest.mark.oldest
def test_it_learns_resumes_and_loads(tmp_path):
    agent = functools.partial(dqn.make_agent, network=OnOneHot())
    harness.train_from_a_bad_start(agent, envs.Delayed, out=tmp_path, steps=2500, launcher="inline")
    assert repertory.resume(tmp_path, agent, steps=3000, launcher="inline").eval_return == 1
    assert repertory.load_policy(tmp_path)(np.array([10, 11])).tolist() == [-1, 0]
