"""The equations that tie states together."""

import numpy as np

from rlspi.design.manifold import Manifold


def test_a_blurred_tie_counts_only_if_the_sensors_noise_explains_the_blur(states):
    blurred = states + np.random.default_rng(0).normal(0, 0.03, states.shape)
    assert Manifold(blurred, noise=0.04).free.tolist() == [False, False, True]
    assert Manifold(blurred, noise=0.02).free.all()


def test_dependent_monomials_are_dropped(states):
    # On a cylinder, the polynomials of degree d span (d + 1)^2 dimensions.
    manifold = Manifold(np.c_[states, states[:, 0] - states[:, 1]])
    assert len(manifold.monomials(6)) == 49
    assert manifold.free.tolist() == [False, False, True, False]
