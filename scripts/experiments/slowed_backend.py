"""The NumPy reference as a plug-in backend that `check_regression` can slow down."""

import os
import time

from pzbench.backends.reference import ReferenceBackend, ReferenceTrainer
from pzbench.common.arrays import Array
from pzbench.common.backend import Recipe

SLOWDOWN_VARIABLE = "PZBENCH_SLOWDOWN"


class SlowedTrainer(ReferenceTrainer):
    def run(self, rows: Array, rates: Array, steps: int) -> Array:
        start_time = time.perf_counter()
        losses = super().run(rows, rates, steps)
        factor = 1 + float(os.environ[SLOWDOWN_VARIABLE])
        deadline = start_time + factor * (time.perf_counter() - start_time)
        while time.perf_counter() < deadline:  # a slower backend keeps its core busy
            pass
        return losses


class SlowedBackend(ReferenceBackend):
    def trainer(self, recipe: Recipe) -> SlowedTrainer:
        return SlowedTrainer(recipe)
