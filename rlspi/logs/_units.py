"""The unit in which a column of plain numbers counts time."""

import math
import re
import unicodedata
from typing import NamedTuple

HOUR, DAY = 3600, 86_400
SECONDS_IN = frozendict(
    {
        "ns|nsecs?|nanos(ec(ond)?s?)?": 1e-9,
        "[u\u03bc]s|[u\u03bc]secs?|micros(ec(ond)?s?)?": 1e-6,
        "ms|msecs?|millis(e[ck](ond|unde)?[sn]?)?": 1e-3,
        "s|se[ckg]s?|seconde?s?|sekunden|segundos": 1.0,
        "mins?|minut[eo][sn]?": 60.0,
        "h|hrs?|hours?|std|stunden|horas|heures": HOUR,
        "d|days?": DAY,
    }
)
BRACKETS = re.compile(r"\s*[(\[]([^()\[\]]+)[)\]]\s*$")
DECIMAL_UNITS = (1.0, 1e-3, 1e-6, 1e-9)
# The years 1990 to 2100: in seconds from 1970, and in the days of spreadsheets and of MATLAB.
EPOCH, SERIAL_DAYS = (6.3e8, 4.1e9), ((32_874, 73_051), (726_834, 767_011))
# Two sample times this close are one. A loop paced by sleeping drifts by some per cent.
AGREEMENT = 0.08


class Unit(NamedTuple):
    """The seconds that one count may be, likeliest first, and any cause to doubt that one."""

    choices: tuple[float, ...]
    doubt: str = ""

    def fitting(self, step: float, dt: float | None) -> float:
        """The choice that makes `step` into `dt`, or else the likeliest."""
        fits = (c for c in self.choices if dt and math.isclose(step * c, dt, rel_tol=AGREEMENT))
        return next(fits, self.choices[0])


def stated(heading: str) -> set[float]:
    """The units that are named in a heading such as `time (ms)`, `t_ms` or `elapsedMillis`."""
    heading = unicodedata.normalize("NFKC", heading)
    for spelling in (heading, re.sub("(?<=[a-z])(?=[A-Z])", " ", heading)):
        words = re.findall(r"[^\W\d_]+", re.sub(r"of.?day", "", spelling.lower()))
        units = {s for p, s in SECONDS_IN.items() if any(re.fullmatch(p, w) for w in words)}
        if units:
            break
    return units


def unit_of_counts(headings: list[str], start: float, step: float) -> Unit:
    """For counts that go from about `start` by `step`. The first heading with a unit decides."""
    for heading in headings:
        note = BRACKETS.search(heading)
        units = stated(note[1] if note else heading)
        # 10 ms and 1/s are multiples, and a count under hh:mm has lost its format.
        if len(units) == 1 and not (note and re.search(r"^\d|:", note[1])):
            return Unit((*units,))
        if units or (note and start < EPOCH[0]):
            return Unit((*SECONDS_IN.values(),), f"{heading!r} names no one unit of time")
    if step < 1 and any(low < start < high for low, high in SERIAL_DAYS):
        return Unit((1.0, DAY), f"a time of {start:.6g} may be in seconds, or be a date in days")
    likeliest = next((unit for unit in DECIMAL_UNITS if EPOCH[0] < start * unit < EPOCH[1]), 1.0)
    # A loop slower than hourly is rarer than a clock that counts in small units.
    is_odd = step * likeliest > HOUR or start * likeliest > EPOCH[1]
    doubt = f"the time goes from about {start:.6g} in steps of {step:.6g}, with no unit"
    return Unit((likeliest, *DECIMAL_UNITS), doubt if is_odd else "")
