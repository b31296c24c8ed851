"""The kernels of global policies, against NumPy and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rlspi
from rlspi._ext.actor_critic import N_LANES, ActorCritic
from rlspi._ext.network import Network
from rlspi._ext.rollout import Rollout
from rlspi.design.manifold import Manifold
from rlspi.model.terms import monomials
from rlspi.policy.laws import NetworkLaw, PolynomialLaw

STRETCH, STRETCHES = 2, 3


def drawn(rng, inputs, units, outputs):
    shapes = (units, inputs + 1), (units, units + 1), (outputs, units + 1)
    return [rng.normal(0, 0.5, shape) for shape in shapes]


def respond(layers, x):
    for k, layer in enumerate(layers):
        x = (x / (1 + np.abs(x)) if k else x) @ layer[:, :-1].T + layer[:, -1]
    return x


def test_a_network_acts_as_its_formula_on_one_state_and_on_many():
    rng, task = np.random.default_rng(0), rlspi.Task(([0] * 3, [4] * 3), ([-1, 2], [3, 3]))
    layers, limits, scaling = drawn(rng, 3, 5, 2), np.outer([-1, 1], [1, 2, 3.0]), task.scaling
    law = NetworkLaw(scaling.centre, scaling.half_width, scaling.centre, limits, *layers)
    policy, x = rlspi.Policy(task, law), rng.normal(2, 5, (45, 3))
    wanted = respond(layers, scaling.to_scaled(x).clip(*limits)) * [2, 0.5] + [1, 2.5]
    assert_allclose(policy(x), wanted.clip(*task.action_bounds), atol=1e-12)
    assert_allclose([policy(row) for row in x], policy(x), atol=1e-12)


def test_a_policy_that_looks_ahead_acts_alike_on_one_state_and_on_many(request):
    policy = rlspi.load(request.config.rootpath / "tests" / "data" / "greedy_v1.rlspi")
    states = np.random.default_rng(0).normal(0, 0.4, (33, 2))
    assert_allclose(policy(states), [policy(x) for x in states], atol=1e-12)


class Loop:
    """Three states, of which the actor sees two, and two actions, on a random quadratic model."""

    def __init__(self, bound=9.0, floor=-np.inf, move_weight=0.0, tied=False):
        rng, self.terms = np.random.default_rng(1), monomials(5, 2)
        self.weights = rng.normal(0, 0.002 if tied else 0.02, (4, len(self.terms)))
        self.actor, self.critic = drawn(rng, 2, 4, 2), drawn(rng, 3, 5, 1)
        self.starts, self.ties = rng.uniform(-1, 1, (N_LANES, 3)), None
        if tied:
            self.starts[:, :2] /= np.hypot(*self.starts[:, :2].T)[:, None]
            self.ties = Manifold(self.starts).ties
        self.bound, self.floor, self.move_weight = bound, floor, move_weight

    def costs(self, actor):
        """The cost to go from each step, the critic's value there, and the states at the end."""
        x, steps, values, actions = self.starts, [], [], []
        for _ in range(STRETCH * STRETCHES):
            values.append(x)
            actions.append(respond(actor, x[:, :2]).clip(-self.bound, self.bound))
            out = self.terms.features(np.c_[x, actions[-1]]) @ self.weights.T
            steps.append(np.maximum(out[:, 3], 2 * self.floor - out[:, 3]))
            x = x + out[:, :3]
            if self.ties is not None:
                x[:, :2] /= np.hypot(*x[:, :2].T)[:, None]
        steps[0] = steps[0] + self.move_weight * np.square(np.diff(actions, axis=0)).sum((0, 2))
        to_go = np.cumsum(steps[::-1], 0)[::-1] + respond(self.critic, x)[:, 0]
        return to_go, np.array(values), x

    def gradients(self):
        limits, focus = np.outer([-1, 1], [9, 9, 9, self.bound, self.bound]), 1e9
        dynamics, networks = self.terms.kernel(self.weights), (Network(2, 4, 2), Network(3, 5, 1))
        kernel = ActorCritic(
            Rollout(dynamics, limits, np.zeros((2, 3)), 1.0, self.ties, floor=self.floor),
            *(self.terms.jacobian(self.weights), *networks, np.zeros((2, 3))),
            **{"stretch": STRETCH, "stretches": STRETCHES, "least": 0, "unit": 1},
            **{"steepest": 1e9, "focus": focus, "move_weight": self.move_weight},
            goal_cost=np.inf,
        )
        flat = [np.concatenate(layers, None) for layers in (self.actor, self.critic)]
        for network, weights in zip(networks, flat, strict=True):
            network.set_weights(weights)
        states, found = np.ascontiguousarray(self.starts.T), [0 * weights for weights in flat]
        kernel(states, np.zeros(N_LANES), 1.0, *found)
        return focus * found[0], focus * found[1], states.T


def slope_of(function, layers):
    slopes = []
    for layer in layers:
        for place in np.ndindex(layer.shape):
            values = []
            for step in (1e-6, -2e-6):
                layer[place] += step
                values.append(function())
            layer[place] += 1e-6
            slopes.append((values[0] - values[1]) / 2e-6)
    return np.array(slopes)


@pytest.mark.parametrize(
    ("options", "error"),
    [({}, 1e-6), ({"floor": 0.0}, 1e-6), ({"move_weight": 3.0}, 1e-6), ({"tied": True}, 0.02)],
)
def test_the_actors_gradient_is_that_of_the_cost(options, error):
    loop = Loop(**options)
    found, _, ends = loop.gradients()
    expected = slope_of(lambda: loop.costs(loop.actor)[0][0].sum(), loop.actor)
    assert_allclose(ends, loop.costs(loop.actor)[2], atol=error / 100)
    assert_allclose(found, expected, atol=error * np.abs(expected).max())


def test_the_critics_gradient_is_that_of_its_squared_error():
    loop = Loop()
    to_go, states = (part[::STRETCH] for part in loop.costs(loop.actor)[:2])
    expected = slope_of(
        lambda: np.square(respond(loop.critic, states)[..., 0] - to_go).sum() / 2, loop.critic
    )
    assert_allclose(loop.gradients()[1], expected, atol=1e-5)


def test_an_action_beyond_its_bound_is_only_pulled_back():
    loop = Loop(bound=0.1)
    loop.actor[2][:, -1] = 50, -50
    biases = loop.gradients()[0][-10:].reshape(2, 5)[:, -1]
    assert biases[0] > 0 > biases[1]


def test_a_step_that_costs_less_than_the_floor_costs_as_much_more():
    task, terms = rlspi.Task((-1, 1), (-1, 1)), monomials(2, 1)
    dynamics, idle = terms.kernel(np.array([[0.0, 0, 0], [0, 1, 0]])), np.zeros((1, 1))
    rollout = Rollout(dynamics, task.scaling.box, np.zeros((2, 1)), 1.0, floor=-0.2)
    law = PolynomialLaw.linear(task, idle).kernel_for(task)
    assert_allclose(rollout.run(law, np.array([[0.5], [-0.1], [-0.9]]), 1)[0], [0.5, -0.1, 0.5])
