"""A nonlinear python-control model goes in, and the closed loop comes out."""

import control
import numpy as np

import rlspi

pendulum = control.nlsys(
    lambda t, x, u, params: [x[1], 15 * np.sin(x[0]) + 3 * u[0]],
    states=2,
    inputs=["torque"],
    outputs=["angle", "speed"],
)
task = rlspi.Task(([-1, -3], [1, 3]), ([-12], [12]), equilibrium=([0, 0], [0]), dt=0.02)
plant = rlspi.Plant.from_control(pendulum, task, lambda x, u: -(x**2 @ [1, 0.1] + 0.1 * u @ u))
agent = rlspi.RLSPI(task, rng=0)
agent.learn(plant, 500)
print(agent.verdict)

controller = agent.policy.to_control(inputs=["angle", "speed"], outputs=["torque"])
controller.dt = None  # act continuously, with no hold, so as to join the continuous model
loop = control.interconnect([pendulum, controller], inplist=["torque"], outlist=["angle"])
response = control.input_output_response(loop, np.linspace(0, 2, 5), 0, [0.7, 0])
print("The angle, every half second:", response.outputs.round(4))
