"""The progress line of a long test or prediction."""

import math
from collections.abc import Callable
from functools import cache
from time import monotonic
from typing import Any

from lightning import Callback

from lightning_byoc.sagemaker.log_lines import PROGRESS_SECONDS, metric_line, time_left_field


class ScoringProgress(Callback):
    def __init__(self, count_batches: Callable[[], float], is_shown: bool) -> None:
        """`count_batches` gives infinity if it cannot tell. It may be slow, so a short job never calls it."""
        self._count_batches, self._is_shown, self._done = cache(count_batches), is_shown, 0

    def on_test_start(self, *_: Any) -> None:
        self._began = self._printed_at = monotonic()

    def on_test_batch_end(self, *_: Any, **__: Any) -> None:
        self._done += 1
        if self._is_shown and (now := monotonic()) - self._printed_at > PROGRESS_SECONDS:
            total = self._count_batches()
            counts = {"progress_batch": self._done}
            counts |= {"batches": int(total)} if math.isfinite(total) else {}
            left = (total - self._done) * (now - self._began) / self._done
            print(metric_line(counts) + time_left_field(left), flush=True)
            self._printed_at = monotonic()
            self._began += self._printed_at - now

    on_predict_start: Any = on_test_start
    on_predict_batch_end: Any = on_test_batch_end
