"""What users stored with a released version opens whole, and acts as it did."""

import json
from pathlib import Path

import numpy as np
import pytest

import rlspi

DATA = Path(__file__).parent / "data"


def stored(name, version):
    recorded = json.loads((DATA / f"expected_v{version}.json").read_text())
    expected = {"states": recorded["states"]} | recorded[name]
    return rlspi.load(DATA / f"{name}_v{version}.rlspi"), expected


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["rlspi", "classic", "policy", "greedy"])
def test_a_regulator_acts_as_it_did_and_goes_on_learning(name, version):
    loaded, expected = stored(name, version)
    policy = getattr(loaded, "policy", loaded)
    np.testing.assert_allclose(policy(expected["states"]), expected["actions"], rtol=1e-12)
    if policy is not loaded:
        assert loaded.steps == expected["steps"]
        rewards = loaded.learn(rlspi.plants.mass_spring(), 500).rewards.sum()
        assert rewards == pytest.approx(expected["rewards_500_later"], rel=1e-2)
        np.testing.assert_allclose(loaded.policy.gain, expected["gain_500_later"], rtol=1e-2)


def test_a_swing_up_acts_as_it_did():
    policy, expected = stored("network", 2)
    np.testing.assert_allclose(policy(expected["states"]), expected["actions"], rtol=1e-12)


@pytest.mark.parametrize("name", ["tracker", "controller", "tracking_policy"])
def test_a_set_point_controller_acts_as_it_did(name):
    loaded, expected = stored(name, 2)
    running = loaded.start(expected["start"]) if "start" in expected else loaded
    for y, set_point, action in expected["calls"]:
        np.testing.assert_allclose(running(y, set_point), action, rtol=1e-9)


def test_a_tracker_keeps_its_model_and_its_data():
    tracker, _ = stored("tracker", 2)
    assert tracker.model.delays == (6,)
    assert "held-out fit" in str(tracker.model).lower()
    verdict = tracker.improve()
    assert verdict.passed
    assert verdict.samples > 1500
