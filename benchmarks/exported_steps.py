"""An exported tracker replays recorded steps, for their time or their instructions."""

import re
import subprocess

import numpy as np

REPLAY = """
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "ctl.h"
#define WIDTH (CTL_N_OUTPUTS + CTL_N_SET_POINTS + CTL_N_DISTURBANCES)
int main(int, char **arguments) {
    static double rows[2048][WIDTH];
    static ctl_state s;
    double start[CTL_N_ACTIONS], u[CTL_N_ACTIONS], best = 1;
    if (!fread(start, sizeof start, 1, stdin)) return 1;
    size_t count = fread(rows, sizeof rows[0], 2048, stdin);
    for (int repeat = atoi(arguments[1]); repeat > 0; repeat--) {
        struct timespec a, b;
        ctl_start(&s, start);
        clock_gettime(CLOCK_MONOTONIC, &a);
        for (size_t t = 0; t < count; t++)
            ctl_step(&s, rows[t], rows[t] + CTL_N_OUTPUTS, rows[t] + WIDTH - CTL_N_DISTURBANCES, u);
        clock_gettime(CLOCK_MONOTONIC, &b);
        double each = (b.tv_sec - a.tv_sec + 1e-9 * (b.tv_nsec - a.tv_nsec)) / count;
        best = each < best ? each : best;
    }
    return printf("%g", best) < 0;
}
"""


def _replay(policy, start, calls, folder, repeats, *tool):
    source, program = policy.to_c(folder)[1], folder / "replay"
    (folder / "replay.c").write_text(REPLAY)
    subprocess.run(["cc", "-O2", source, folder / "replay.c", "-o", program], check=True)
    given = np.concatenate([start, *map(np.concatenate, calls)]).tobytes()
    command = [*tool, program, str(repeats)]
    return subprocess.run(command, input=given, capture_output=True, check=True).stdout


def mean_time(policy, start, calls, folder):
    return float(_replay(policy, start, calls, folder, 100))


def instructions(policy, start, calls, folder):
    """Of each step, as Valgrind counts them."""
    options = "--tool=callgrind --toggle-collect=ctl_step --dump-after=ctl_step --combine-dumps=yes"
    counts = folder / "counts"
    _replay(
        policy,
        start,
        calls,
        folder,
        1,
        "valgrind",
        *options.split(),
        f"--callgrind-out-file={counts}",
    )
    return np.array(re.findall(r"^totals: (\d+)", counts.read_text(), re.MULTILINE), int)[
        : len(calls)
    ]
