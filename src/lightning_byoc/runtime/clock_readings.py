"""Tell a time that this process has just read from any other number."""

import time
from collections.abc import Callable
from typing import Any

_CLOCKS: list[Callable[[], float]] = [time.time, time.monotonic, time.perf_counter]
_CLOCKS += [time.time_ns, time.monotonic_ns, time.perf_counter_ns]


class ClockReadings:
    """It contains every time that a clock has shown since it was created."""

    def __init__(self) -> None:
        self._began = [clock() for clock in _CLOCKS]

    def __contains__(self, value: Any) -> bool:
        readings = zip(self._began, _CLOCKS, strict=True)
        return any(type(began) is type(value) and began <= value <= clock() for began, clock in readings)
