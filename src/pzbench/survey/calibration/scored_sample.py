"""Galaxies with a model's scores: the input to calibration, thresholding and evaluation."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from threadpoolctl import threadpool_limits

from pzbench.backends.pool.cores import count_usable_cores
from pzbench.backends.pool.prefetch import map_with_prefetch
from pzbench.common.arrays import Array, RowArrays, retain_freed_memory
from pzbench.common.galaxies.scaling import Inputs
from pzbench.common.galaxies.splits import Role
from pzbench.common.galaxies.values import Status
from pzbench.common.methods.density_calibration import compute_sharpness, compute_smooth_pit
from pzbench.common.methods.predictor import Predictor
from pzbench.common.methods.protocols import Prediction
from pzbench.common.metrics.outlier_criteria import OutlierCriteria
from pzbench.common.network import BLOCK_ROWS
from pzbench.survey.calibration.photoz_bins import assign_bins

# With its padding, a batch nearly fills 4 blocks.
_BATCH_ROWS = 3.65 * BLOCK_ROWS
# No statistic in a model file describes fewer galaxies.
MIN_GROUP_SIZE = 10
# Thresholds lie on this grid of log odds, so that none is the exact score of a held-out galaxy.
_SCORE_GRID = np.sinh(np.arange(-80 * 64, 80 * 64 + 1) / 64).astype(np.float32)
# The role of a training row that was scored out of fold.
CROSS_FITTED = Role.OTHER
# The values of `ScoredSample.classes`.
OUTLIER, NO, CO, FAILED = CLASSES = range(4)


def map_batches[T](function: Callable[[Array], T], row_count: int) -> Iterator[T]:
    """Apply `function` to each batch's row indices, in threads, and yield the results in order."""
    retain_freed_memory()
    core_count = count_usable_cores()
    batches = np.array_split(
        np.arange(row_count, dtype=np.int32), max(core_count, math.ceil(row_count / _BATCH_ROWS))
    )
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(core_count) as thread_pool:
        yield from map_with_prefetch(
            lambda rows: thread_pool.submit(function, rows), batches, core_count
        )


def predict_batch(predictor: Predictor, inputs: Inputs, redshift: Array | None) -> Prediction:
    """With the true `redshift`, the result has what the calibration of p(z) is fitted to."""
    prediction = predictor.predict(inputs, include_pdf=redshift is not None)
    if redshift is None or (pdf := prediction.pdf) is None:
        return prediction
    pit = compute_smooth_pit(pdf, np.array(prediction.edges), redshift)
    return replace(prediction, pdf=None, pit=pit, sharpness=compute_sharpness(pdf))


def predict_in_batches(
    predictor: Predictor, inputs: Inputs, redshift: Array | None = None
) -> Prediction:
    def predict_rows(rows: Array) -> Prediction:
        return predict_batch(
            predictor, inputs.take(rows), None if redshift is None else redshift[rows]
        )

    return Prediction.concatenate(list(map_batches(predict_rows, len(inputs.magnitudes))))


def compute_magnitude_and_colours(inputs: Inputs) -> tuple[Array, Array]:
    first, middle, last = inputs.magnitudes.T[[0, inputs.magnitudes.shape[1] // 2, -1]]
    return middle, np.column_stack([first - middle, middle - last])


def round_scores_up(scores: Array, stride: int = 1) -> Array:
    """Round up to every `stride`-th point of the threshold grid."""
    grid = _SCORE_GRID[::stride]
    return grid.take(np.searchsorted(grid, scores), mode="clip")


@dataclass(frozen=True)
class ScoredSample(RowArrays):
    z_phot: Array
    score: Array  # log odds, before calibration
    width: Array  # of the 68% interval; 0 without one
    magnitude: Array  # in one band
    colour: Array  # across the bluer and the redder half of the bands: (rows, 2)
    status: Array
    role: Array
    co: Array
    no: Array
    redshift: Array  # NaN where unknown
    failed: Array  # whether the spectrum failed, so that `co` and `no` are unknown
    bin_edge: Array | None = None  # if `score` is only the mean of a bin, the bin's upper edge
    z_phot_range: Array | None = None  # if `z_phot` is only known to lie in a range: (rows, 2)
    pit: Array | None = None  # as in `Prediction`
    sharpness: Array | None = None

    @classmethod
    def from_prediction(
        cls,
        criteria: OutlierCriteria,
        prediction: Prediction,
        inputs: Inputs,
        status: Array,
        redshift: Array,
        role: Array | int = Role.CALIBRATION,
    ) -> Self:
        magnitude, colours = compute_magnitude_and_colours(inputs)
        low, high = prediction.z_low, prediction.z_high
        return cls(
            prediction.z_phot,
            prediction.score,
            np.zeros_like(prediction.score) if low is None or high is None else high - low,
            magnitude,
            colours,
            status,
            np.broadcast_to(role, len(status)).astype(np.int8),
            criteria.is_co(prediction.z_phot, redshift),
            criteria.is_no(prediction.z_phot, redshift),
            redshift,
            np.isnan(redshift),
            pit=prediction.pit,
            sharpness=prediction.sharpness,
        )

    @classmethod
    def from_batches(cls, batches: Iterator[Self], row_count: int) -> Self:
        """As `concatenate`, for `row_count` rows in all, without holding every batch at once."""
        columns: dict[str, Array] = {}
        start = 0
        for batch in batches:
            for name, values in vars(batch).items():
                if values is not None:
                    if name not in columns:
                        columns[name] = np.empty((row_count, *values.shape[1:]), values.dtype)
                    columns[name][start : start + len(batch)] = values
            start += len(batch)
        return cls(**columns)

    def __len__(self) -> int:
        return len(self.score)

    @property
    def supported(self) -> Array:
        return np.asarray(self.status < Status.UNSUPPORTED)

    @property
    def classes(self) -> Array:
        return np.select([self.failed, self.co, self.no], [FAILED, CO, NO], OUTLIER)

    def select_bin(self, edges: Sequence[float], index: int) -> Array:
        """Return the mask of a tomographic bin, including the errors that may lie in it."""
        if self.z_phot_range is None:
            return np.asarray(assign_bins(self.z_phot, edges) == index)
        (low, high), (row_low, row_high) = (
            np.array(edges, np.float32)[index : index + 2],
            self.z_phot_range.T,
        )
        is_inside, overlaps = (
            (row_low >= low) & (row_high <= high),
            (row_low < high) & (row_high > low),
        )
        return np.asarray(is_inside | (overlaps & (self.co | self.failed)))

    @property
    def score_bound(self) -> Array:
        """The lowest candidate threshold that does not flag the row."""
        return round_scores_up(self.score) if self.bin_edge is None else self.bin_edge

    @property
    def features(self) -> Array:
        """The variables besides the score that a selection can depend on: (rows, 5)."""
        return np.column_stack([self.magnitude, self.colour, self.z_phot, self.width])

    @classmethod
    def from_tensors(cls, tensors: dict[str, Array]) -> Self:
        """Read the rows that a model file of format 3 stores."""
        row_count = len(tensors["score"])
        arrays = {
            name: array.astype(np.float32) if array.dtype.kind == "f" else array
            for name, array in tensors.items()
        }
        redshift = np.full(row_count, np.nan, np.float32)
        return cls(**arrays, redshift=redshift, failed=np.zeros(row_count, bool))

    def drop_duplicates(self) -> Self:
        """Deduplicate by value, since format 3 stores no IDs."""
        values = np.column_stack([self.features, self.score])
        return self.take(np.sort(np.unique(values, axis=0, return_index=True)[1]))
