"""do-mpc on a rig's own equations, as the peer for the time of a step."""

import time
import warnings

import numpy as np
from peers import peer


def do_mpc_of(rig, horizon):
    """Nonlinear MPC with the true state, compiled as do-mpc does it, and its set points.

    It has no `max_move`, which would only slow it. Actions in their dead time are states.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        do_mpc, casadi = peer("do_mpc"), peer("casadi")
    casadi.GlobalOptions.setNumpyMode(-1)
    model, wanted = do_mpc.model.Model("discrete"), np.zeros(rig.k)
    x = model.set_variable("_x", "x", (rig.n + rig.m * (rig.memory - 1), 1))
    u, target = model.set_variable("_u", "u", (rig.m, 1)), model.set_variable("_tvp", "r", rig.k)
    parts, waiting = (
        casadi.vertsplit(x)[: rig.n],
        casadi.vertsplit(u) + casadi.vertsplit(x)[rig.n :],
    )
    recent = [waiting[i : i + rig.m] for i in range(0, len(waiting), rig.m)]
    model.set_rhs("x", casadi.vertcat(*rig.advance(parts, recent, 0), *waiting[: -rig.m]))
    y = model.set_expression("y", casadi.vertcat(*rig.sensors(*parts)))
    model.set_expression("cost", casadi.sumsqr((y[: rig.k] - target) / rig.y_half[: rig.k]))
    model.setup()
    mpc = do_mpc.controller.MPC(model)
    mpc.settings.n_horizon, mpc.settings.t_step = horizon, rig.dt
    mpc.settings.supress_ipopt_output()
    mpc.set_objective(mterm=model.aux["cost"], lterm=model.aux["cost"])
    mpc.set_rterm(u=rig.move_weight / rig.u_half**2)
    mpc.bounds["lower", "_u", "u"], mpc.bounds["upper", "_u", "u"] = rig.action_bounds
    for sign, ends in zip((-1, 1), rig.limits or ((), ()), strict=True):
        for i in np.flatnonzero(np.isfinite(ends)):
            mpc.set_nl_cons(
                f"limit{i}_{sign + 1}", sign * model.aux["y"][i], sign * ends[i], True, 1e3
            )
    template = mpc.get_tvp_template()

    def set_points(now):
        template["_tvp", :, "r"] = wanted
        return template

    mpc.set_tvp_fun(set_points)
    mpc.setup()
    mpc.x0, mpc.u0 = np.r_[rig.x0, np.tile(rig.u0, rig.memory - 1)], rig.u0
    mpc.set_initial_guess()
    return mpc, wanted


def step_times(rig, horizon, holds):
    """The seconds of each step through that many holds of the rig's test, and its last error."""
    (mpc, wanted), live, times = do_mpc_of(rig, horizon), rig.live(), []
    for wanted[:] in rig.test()[0][: holds * rig.hold]:
        state = np.concatenate([live.x, *live.recent[:-1]])
        began = time.perf_counter()
        u = mpc.make_step(state)
        times.append(time.perf_counter() - began)
        live.step(u.ravel())
    return np.array(times), abs((live.outputs()[: rig.k] - wanted) / rig.y_half[: rig.k]).max()
