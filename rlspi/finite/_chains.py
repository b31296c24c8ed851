"""The structure and the stationary distribution of a Markov chain."""

import numpy as np
from scipy.sparse import csgraph

from rlspi._ext import bellman
from rlspi._validation import Array, Indices
from rlspi.finite._linear import SMALL, identity_minus, solve
from rlspi.finite._tables import Mask, Matrix, as_csr, as_dense, is_sparse


def reachable(chain: Matrix, sources: Mask) -> Mask:
    """The states that some path from `sources` enters."""
    if sources.all():
        return sources
    hops = csgraph.dijkstra(
        as_csr(chain), indices=np.flatnonzero(sources), unweighted=True, min_only=True
    )
    found: Mask = np.isfinite(hops)
    return found


def closed_classes(chain: Matrix) -> tuple[Indices, Indices]:
    """Each state's communicating class, and the classes that are never left."""
    graph = as_csr(chain)
    count, labels = csgraph.connected_components(graph, connection="strong")
    origins = np.repeat(labels, np.diff(graph.indptr))
    left = origins[origins != labels[graph.indices]]
    return labels.astype(np.intp), np.setdiff1d(np.arange(count), left)


def period(chain: Matrix, instant: int | None) -> int:
    """The period of an irreducible chain in which leaving the state `instant` takes no time."""
    if chain.diagonal().any():
        return 1
    graph = as_csr(chain)
    root = instant or 0
    depth = csgraph.dijkstra(graph, indices=[root], unweighted=True)[0].astype(np.int32)
    arrival = depth.copy()
    if instant is not None:
        arrival[root] = 1
    return int(np.gcd.reduce(np.repeat(depth, np.diff(graph.indptr)) + 1 - arrival[graph.indices]))


def stationary(chain: Matrix) -> Array:
    """The stationary distribution of an irreducible chain."""
    size = chain.shape[0]
    mass: Array = np.full(size, 1 / size)
    if size > SMALL:
        backward, previous = chain.T, np.inf
        for step in range(1, 400):
            old, mass = mass, np.asarray(backward @ mass, np.float64)
            if step % 8 == 0:
                error = np.max(np.abs(mass - old) / (mass + old + 1e-300))
                if error < 1e-14:
                    mass /= mass.sum()
                    return mass
                if step > 24 and error > previous / 2:
                    break
                previous = error
    if size <= (2000 if is_sparse(chain) else 1000):
        bellman.eliminate(as_dense(chain).copy(), mass)
    else:
        # Pinning a likely state leaves a well-conditioned system for the others.
        pinned = int(mass.argmax())
        rest = np.delete(np.arange(size), pinned)
        inflow = as_dense(chain[[pinned]])[0, rest]
        others = solve(identity_minus(chain[rest][:, rest].T), inflow, mass[rest] / mass[pinned])
        mass = np.insert(np.maximum(others, 1e-200), pinned, 1)
    return mass / float(mass.sum())
