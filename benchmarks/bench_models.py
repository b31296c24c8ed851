"""`identify` and `fit` beside other packages for models, which are judged by their fit too."""

import io
from contextlib import redirect_stdout

import numpy as np
import pytest
from conftest import duration
from peers import peer
from problems import PROBLEMS
from recordings import LOGS, REAL, recorded
from rigs import RIGS
from tracking_tools import log_of

import rlspi

pytestmark = [pytest.mark.main, pytest.mark.filterwarnings("ignore")]

# Readings that start a free run, and the lags of SysIdentPy's model.
FIRST, LAGS = 30, 6
# These cannot run free: the plant is unstable.
UNSTABLE = "levitation", "reactor"


def fit_of(y, simulated):
    y, simulated = y[FIRST:], simulated[FIRST:]
    return 100 * (1 - np.linalg.norm(y - simulated, axis=0) / np.linalg.norm(y - y.mean(0), axis=0))


def n4sid(y, u):
    """A function that scores SIPPY's model, whose order is chosen by BIC."""
    identify, y_mean, u_mean = peer("sippy_unipi").system_identification, y.mean(0), u.mean(0)
    with redirect_stdout(io.StringIO()):
        model = identify((y - y_mean).T, (u - u_mean).T, "N4SID", IC="BIC", SS_orders=[1, 10])

    def score(y, u):
        x, simulated = np.zeros(len(model.A)), []
        for t, (reading, action) in enumerate(zip(y - y_mean, u - u_mean, strict=True)):
            simulated.append(model.C @ x + model.D @ action)
            x = model.A @ x + model.B @ action + (t < FIRST) * model.K @ (reading - simulated[-1])
        return fit_of(y, simulated + y_mean)

    return score


def frols(y, u):
    """The same for SysIdentPy's, of degree 2. It takes one output."""
    selection = peer("sysidentpy.model_structure_selection")
    basis = peer("sysidentpy.basis_function").Polynomial(2)
    lags = LAGS if u.shape[1] == 1 else [list(range(1, 1 + LAGS))] * u.shape[1]
    model, start = selection.FROLS(ylag=LAGS, xlag=lags, basis_function=basis), FIRST - LAGS
    model.fit(X=u, y=y)
    return lambda y, u: fit_of(y, np.r_[y[:start], model.predict(X=u[start:], y=y[start:FIRST])])


@pytest.mark.parametrize("name", [*REAL, *(name for name in RIGS if name not in UNSTABLE)])
def test_identify(name, timed, record):
    if name in RIGS:
        parts = [(y, np.hstack(inputs)) for y, *inputs in (log_of(name), log_of(name, 1000, 1))]
    elif LOGS.exists():
        parts = [[np.c_[signal] for signal in part] for part in recorded(name)]
    else:
        pytest.skip("set RLSPI_LOGS to the folder of the public recordings")
    (y, u), test = parts
    mine, model = timed("rlspi", lambda: rlspi.identify(y, u))
    fit = model.score(*test).min()
    assert fit > REAL.get(name, 90)  # before a missing peer can skip it
    cells = [f"{fit:.1f}% in {duration(mine)}"]
    for method in (n4sid, frols)[: 2 if y.shape[1] == 1 else 1]:
        seconds, score = timed(method.__name__, lambda method=method: method(y, u), 0.3)
        cells.append(f"{score(*test).min():.1f}% in {duration(seconds)} ({seconds / mine:.2f})")
    record(f"`{name}`: rlspi, SIPPY, SysIdentPy", "; ".join(cells))


@pytest.mark.parametrize("name", ["upright_pendulum", "tanh_input", "cart_pole"])
def test_fit_against_pysindy(compare, name):
    pysindy, problem, rng = peer("pysindy"), PROBLEMS[name], np.random.default_rng(0)
    x = rng.uniform(*problem.state_bounds, (2000, problem.n))
    u = rng.uniform(*problem.action_bounds, (2000, problem.m))
    after, rewards, task = problem.step(x, u), -problem.cost(x, u), problem.plant().task

    def ours():
        agent = rlspi.RLSPI(task, 0)
        agent.fit(x, u, rewards, after)
        return agent.policy

    def theirs():
        model = pysindy.SINDy(pysindy.STLSQ(1e-3), pysindy.PolynomialLibrary(5))
        return model.fit(x, 1.0, x_dot=after - x, u=u)

    assert theirs().score(x, 1.0, x_dot=after - x, u=u) > 0.99
    compare(
        f"`fit` on 2,000 rows of `{name}`, policy included",
        ours,
        {"PySINDy's model alone": theirs},
        lambda policy: problem.score(policy) < 1.01 * problem.optimum(),
    )
