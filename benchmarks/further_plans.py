"""Three more jobs that look ahead, which played no part in the planner's design.

Run this file to rewrite their least costs; that needs CasADi.
"""

import json
from pathlib import Path

import numpy as np
from plans import Economy, between, write_references
from rigs import Rig, root

REFERENCES = Path(__file__).with_suffix(".json")


def kiln(lining, ware, power, draught):
    radiated = 6e-10 * ((lining + 273) ** 4 - (ware + 273) ** 4)
    lost = (0.02 + draught) * (lining - 20)
    return (power - lost - 0.1 * radiated) / 0.8, 0.1 * radiated / 0.5


def blender(level, strength, syrup, water, leak):
    inflow = syrup + water
    return (inflow + leak - 0.8 * root(level)) / 12, (syrup - inflow * strength) / (12 * level)


def cold_store(air, goods, compressor, traffic):
    cooling = compressor * (1.6 + 0.03 * air)
    return (0.05 * (15 - air) + 2 * (goods - air) + traffic - cooling) / 0.6, 2 * (air - goods) / 9


PROFILES = {
    "kiln": Rig(
        kiln,
        lambda lining, ware: (ware,),
        [600, 600, 12],
        2,
        ([300], [900]),
        ([0], [30]),
        ([450], [750]),
        0.05,
        160,
        0.002,
        noise=0.002,
        taps=((0, 2),),
    ),
    "blender": Rig(
        blender,
        lambda level, strength: (level, strength),
        [1, 0.4, 0.3, 0.5],
        1,
        ([0.3, 0.1], [1.7, 0.7]),
        ([0, 0], [0.8, 1]),
        ([0.75, 0.3], [1.25, 0.5]),
        0.1,
        100,
        0.03,
        noise=0.003,
        taps=((0, 3), (1, 0)),
        max_move=[0.1, 0.1],
    ),
}
ECONOMIES = {
    "cold_store": Economy(
        Rig(
            cold_store,
            lambda air, goods: (air,),
            [-21, -21, 1.8],
            0.25,
            ([-28], [-14]),
            ([0], [5]),
            ([-24], [-18]),
            0,
            96,
            1.0,
            noise=0.005,
            taps=((0, 1),),
            load_is_measured=True,
        ),
        lambda t: 0.8 * between(t, 8, 18)[:, 0] - 0.3 + 0.15 * np.sin(t / 5),
        lambda t: (np.full((len(t), 1), -25.0), np.full((len(t), 1), -18.0)),
        lambda t: 0.25 * (0.1 + 0.15 * between(t, 6, 22) + 0.25 * between(t, 17, 20)),
    )
}


def least_costs():
    return json.loads(REFERENCES.read_text())


if __name__ == "__main__":
    write_references(PROFILES, ECONOMIES, REFERENCES)
