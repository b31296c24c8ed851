"""Public recordings of real rigs. They are not ours to ship: RLSPI_LOGS names their folder."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

LOGS = Path(os.environ.get("RLSPI_LOGS", Path(__file__).parents[3] / "shared" / "logs"))
# The least free-run fit that each should get, in %.
REAL = {
    "hair_dryer.dat": 85.4,
    "gas_furnace.csv": 31.5,
    "cascaded_tanks.csv": 75,
    "dc_motor_prbs.csv": 84.2,
}


def recorded(name):
    """The outputs and the actions to fit, and those to test on."""
    if name == "cascaded_tanks.csv":
        table = pd.read_csv(LOGS / name)
        return (table.yEst, table.uEst), (table.yVal, table.uVal)
    rows = np.loadtxt(LOGS / name) if name.endswith("dat") else pd.read_csv(LOGS / name).to_numpy()
    return [(part[:, -1], part[:, -2]) for part in np.split(rows, [int(0.7 * len(rows))])]
