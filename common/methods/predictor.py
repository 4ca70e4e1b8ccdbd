"""Inference in NumPy: from magnitudes to a photo-z and a CO score."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.galaxies.scaling import Inputs
from pzbench.common.methods.density_calibration import CALIBRATION_KEY, PdfCalibration
from pzbench.common.methods.protocols import SKIP_STATISTICS_KEY, Prediction, State
from pzbench.common.methods.registry import get_flagger, get_photoz_source
from pzbench.common.network import BLOCK_ROWS
from pzbench.common.settings import SharedSpec

# OpenBLAS's AVX2 kernel rounds a row's sums according to its offset in a tile of this height.
_TILE_HEIGHT = 12


@dataclass(frozen=True)
class Predictor:
    spec: SharedSpec
    state: State

    def predict(self, inputs: Inputs, include_pdf: bool = False) -> Prediction:
        """Score `inputs.z_phot`, or if that is None the predictor's own photo-z."""
        padded_indices, source_rows = _compute_padded_layout(inputs.magnitudes)
        padded_inputs = inputs.take(source_rows)
        if padded_inputs.z_phot is None:
            padded_inputs = get_photoz_source(self.spec).estimate_photoz(self.state, padded_inputs)
        return (
            get_flagger(self.spec)
            .predict(self.state, padded_inputs, include_pdf)
            .take(padded_indices)
        )

    def with_pdf_calibration(self, calibration: PdfCalibration | None) -> Self:
        """Return a predictor whose p(z) and interval are calibrated. Its scores are the same."""
        return replace(self, state=self.state | {CALIBRATION_KEY: calibration})

    def without_pdf_statistics(self) -> Self:
        """Return a faster predictor, which gives no interval and no second peak."""
        return replace(self, state=self.state | {SKIP_STATISTICS_KEY: True})

    def with_unweighted_scores(self) -> Self:
        """Return a predictor that uses the flagger's `unweighted_settings`."""
        flagger = get_flagger(self.spec)
        settings = flagger.settings.model_copy(update=flagger.unweighted_settings)
        return replace(self, spec=self.spec.model_copy(update={flagger.section: settings}))


def _compute_padded_layout(magnitudes: Array) -> tuple[Array, Array]:
    """Lay out the rows in a batch that is padded to a multiple of `BLOCK_ROWS`.

    A hash of each row's values sets its offset in a BLAS tile, so its prediction is bitwise
    independent of the other rows. Padding repeats the first row.

    Return each input row's padded index, and the input row at each padded index.
    """
    row_hashes = sum(magnitudes.astype(np.float32, copy=False).T.view(np.uint32), np.uint32(0))
    tile_offsets = np.asarray((row_hashes * np.uint32(0x9E3779B1) >> 16) % _TILE_HEIGHT, np.uint8)
    padded_indices = np.empty(len(tile_offsets), np.intp)
    for offset in range(_TILE_HEIGHT):
        row_indices = np.flatnonzero(tile_offsets == offset)
        padded_indices[row_indices] = np.arange(
            offset, offset + _TILE_HEIGHT * len(row_indices), _TILE_HEIGHT
        )
    block_count = padded_indices.max(initial=-1) // BLOCK_ROWS + 1
    source_rows = np.zeros(BLOCK_ROWS * block_count, np.intp)
    source_rows[padded_indices] = np.arange(len(padded_indices))
    return padded_indices, source_rows
