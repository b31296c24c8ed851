"""Looking ahead: profiles and tariffs against their least costs, and an arm with joint limits."""

import further_plans
import numpy as np
import plans
import pytest
import two_link_arm
from rigs import RIGS
from tracking_tools import fitted

import rlspi

SEEDS = range(3)
# The least error of release 0.2.0 on the arm's path, in radians, over the same seeds.
WITHOUT_PREVIEW = 0.0429


def worst_profile(rig, policies, least):
    scores = [plans.follow(rig, each.start(rig.u0), seed) for seed, each in enumerate(policies)]
    return max(each.cost for each in scores) / least, max(each.excess for each in scores)


def worst_bill(job, least):
    scores = []
    for seed in SEEDS:
        tracker = rlspi.Tracker(rlspi.TrackingTask(**job.task), seed)
        tracker.fit(*job.record(seed=seed))
        scores.append(job.score(tracker.policy.start(job.rig.u0), seed))
    return np.max(scores, 0) / [least, 1]


def test_profiles(record):
    table = []
    for name, rig in RIGS.items():
        policies = [fitted(name, seed).policy for seed in SEEDS]
        table.append(worst_profile(rig, policies, plans.least_costs()[name]))
        record(f"profile, {name}", "cost {:.2f}, excess {:.3f}".format(*table[-1]))
    costs, excesses = np.transpose(table)
    record("profile, geometric mean", f"{(mean := np.exp(np.log(costs).mean())):.2f}")
    assert mean <= 1.35
    assert excesses.max() <= 0.02


@pytest.mark.parametrize(
    "name", ["heat_pump", pytest.param("water_tower", marks=pytest.mark.quick)]
)
def test_a_tariff(name, record):
    bill, excess = worst_bill(plans.ECONOMIES[name], plans.least_costs()[name])
    record(name, f"bill {bill:.3f}, excess {excess:.3f}")
    assert bill <= 1.05
    assert excess <= 0.02


@pytest.mark.parametrize(("name", "most"), [("kiln", 1.35), ("blender", 1.35)])
def test_a_further_profile(name, most, record):
    rig = further_plans.PROFILES[name]
    trackers = [rlspi.Tracker(rlspi.TrackingTask(**rig.task), seed) for seed in SEEDS]
    for seed, tracker in enumerate(trackers):
        tracker.learn(rig.live(seed).step, start=rig.u0)
    policies, least = [each.policy for each in trackers], further_plans.least_costs()[name]
    cost, _ = worst_profile(rig, policies, least)
    blind = policies[0].start(rig.u0)
    without = plans.follow(rig, lambda y, r, d: blind(y, r[0], d)).cost / least
    record(f"profile, {name}", f"cost {cost:.2f}, and {without:.0f} with no rows ahead")
    assert cost <= most


def test_a_further_tariff(record):
    job, least = further_plans.ECONOMIES["cold_store"], further_plans.least_costs()["cold_store"]
    bill, excess = worst_bill(job, least)
    record("cold_store", f"bill {bill:.3f}, excess {excess:.3f}")
    assert bill <= 1.05
    assert excess <= 0.02


@pytest.mark.parametrize("seed", SEEDS)
def test_an_arm_with_two_links(seed, record):
    policy = two_link_arm.learned(seed).policy
    farthest = two_link_arm.farthest_between_corners(policy, seed)
    error = two_link_arm.path_error(policy, seed)
    record(f"arm, seed {seed}", f"up to {farthest:.3f} rad; {1e3 * error:.2f} mrad off its path")
    assert abs(np.array(policy.region)).min() > 1
    assert farthest <= two_link_arm.LIMIT
    assert error <= WITHOUT_PREVIEW / 10
