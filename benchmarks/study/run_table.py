"""Run records as a DataFrame, with each run's library versions and spec keys."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from pzbench.benchmarks.study.directory import build_run_row
from pzbench.benchmarks.study.records import COUNT_NAMES, Run
from pzbench.common.metrics.rates import METRICS
from pzbench.common.spec_files import flatten_tree

if TYPE_CHECKING:
    import pandas as pd

# Columns that are None where they are undefined, and NaN in the DataFrame.
_OPTIONAL_NUMBER_COLUMNS = [*METRICS, "peak_gpu_bytes"]


def build_run_table(runs: Iterable[Run]) -> "pd.DataFrame":
    import pandas as pd

    table = pd.DataFrame(map(_build_row, runs))
    if table.empty:
        return pd.DataFrame(columns=["backend", "seed", *METRICS])
    return table.astype(dict.fromkeys(_OPTIONAL_NUMBER_COLUMNS, float))


def _build_row(run: Run) -> dict[str, object]:
    software = dict(run.environment.software)
    row = build_run_row(run) | {
        f"n_{name}": run.counts.get(name, math.nan) for name in sorted(COUNT_NAMES)
    }
    row |= {"sweep_id": run.timing.sweep_id}
    row |= {"loop": software.pop("loop", None), "commit": software.pop("pzbench commit", None)}
    row |= {f"{library}_version": version for library, version in software.items()}
    # `device` and `matmul_precision` keep their measured values, and `precision` the metric's.
    for key, value in flatten_tree(run.study.spec.model_dump(exclude={"format_version"})):
        row.setdefault(key, tuple(value) if isinstance(value, list) else value)
    return row
