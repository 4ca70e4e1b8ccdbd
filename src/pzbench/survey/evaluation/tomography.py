"""What a cut or a weighting does to tomographic bins: their n(z), mean redshift and width."""

import warnings
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.methods.protocols import Prediction
from pzbench.common.stored import FrozenModel
from pzbench.survey.calibration.photoz_bins import OUTSIDE, assign_bins
from pzbench.survey.evaluation.performance import MIN_BOOTSTRAP_ROWS, Estimate, estimate_rate

# The bootstrap resamples random blocks of galaxies, so its cost is independent of their number.
_BLOCK_COUNT, _RESAMPLE_COUNT = 400, 2000
_GRID_STEP = 0.02  # the bin width of n(z) in log(1 + z), beyond any grid of p(z)
_BEFORE, _CUT, _WEIGHTED = range(3)  # the indices of the selections


class Distribution(FrozenModel):
    """An n(z)."""

    mean: float
    width: float  # the standard deviation
    below: float  # the fraction that lies below the tomographic bin
    above: float
    density: list[float]  # between `Tomography.redshift_edges`, with an area of 1


class Bias(FrozenModel):
    """An estimate of n(z), minus the truth."""

    mean: Estimate
    width: Estimate


class Selection(FrozenModel):
    """A bin's galaxies, chosen or weighted in one way. With none left, there is no n(z)."""

    galaxies: float  # the sum of their weights
    effective_galaxies: float  # Kish's effective sample size
    kept: Estimate
    true: Distribution | None = None
    true_density_error: list[float] | None = None  # one standard deviation, from counting
    photoz_bias: Bias | None = None  # with the histogram of z_phot as the estimate
    stacked: Distribution | None = None  # the mean p(z), if the model has one
    stacked_bias: Bias | None = None


class TomographicBin(FrozenModel):
    low: float
    high: float
    before: Selection
    cut: Selection
    weighted: Selection


class Tomography(FrozenModel):
    redshift_edges: list[float]
    bins: list[TomographicBin]
    outside: int  # galaxies whose z_phot is in no bin

    @property
    def has_pdf(self) -> bool:
        return any(z_bin.before.stacked for z_bin in self.bins)


class TomographyAccumulator:
    """Accumulates batches, keeping only the stacked p(z) and a few moments per galaxy."""

    def __init__(self, edges: Sequence[float]) -> None:
        self._edges, self._outside_count = list(edges), 0
        self._batches_by_bin: list[list[Array]] = [[] for _ in pairwise(edges)]
        self._stacked_pdfs: Array | None = None  # (tomographic bins, selections, bins of p(z))
        self._pdf_edges: Sequence[float] = ()

    def add_batch(
        self, prediction: Prediction, redshift: Array, kept: Array, weight: Array
    ) -> None:
        z_phot, pdf = prediction.z_phot, prediction.pdf
        columns = [np.ones(len(kept)), kept, weight, redshift, z_phot]
        if pdf is not None:
            self._pdf_edges = prediction.edges
            columns += [*_compute_bin_moments(np.array(prediction.edges)) @ pdf.T]
            if self._stacked_pdfs is None:
                self._stacked_pdfs = np.zeros((len(self._batches_by_bin), 3, pdf.shape[1]))
        table = np.array(columns, np.float64)
        bin_indices = assign_bins(z_phot, self._edges)
        self._outside_count += int((bin_indices == OUTSIDE).sum())
        for bin_index, batches in enumerate(self._batches_by_bin):
            is_in_bin = bin_indices == bin_index
            batches.append(table[:, is_in_bin])
            if pdf is not None and self._stacked_pdfs is not None:
                self._stacked_pdfs[bin_index] += batches[-1][:3] @ pdf[is_in_bin]

    def compute_tomography(self) -> Tomography:
        max_redshift = max(
            batch[3].max(initial=0) for batches in self._batches_by_bin for batch in batches
        )
        grid, bins = _extend_grid(self._pdf_edges or [0], max_redshift), []
        for bin_index, bounds in enumerate(pairwise(self._edges)):
            stacks = None if self._stacked_pdfs is None else self._stacked_pdfs[bin_index]
            bins.append(
                _measure_bin(bounds, np.hstack(self._batches_by_bin[bin_index]), stacks, grid)
            )
        return Tomography(redshift_edges=grid.tolist(), bins=bins, outside=self._outside_count)


def _compute_bin_moments(edges: Array) -> Array:
    """The means of z and of z^2 in each bin."""
    centres = (edges[:-1] + edges[1:]) / 2
    return np.array([centres, centres**2 + np.diff(edges) ** 2 / 12])


def _extend_grid(edges: Sequence[float], max_redshift: float) -> Array:
    """Append bins to `edges` until they cover `max_redshift`."""
    start = np.log1p(edges[-1])
    count = max(0, int((np.log1p(max_redshift) - start) // _GRID_STEP) + 1)
    return np.concatenate([edges, np.expm1(start + _GRID_STEP * np.arange(1, count + 1))])


def _measure_bin(
    bounds: tuple[float, float], table: Array, stacked_pdfs: Array | None, grid: Array
) -> TomographicBin:
    """`table` has the layout that `TomographyAccumulator.add_batch` builds."""
    weights, (redshift, z_phot, *pdf_powers) = table[:3], table[3:]
    powers = np.array([table[0], redshift, redshift**2, z_phot, z_phot**2, *pdf_powers])
    selections = []
    for selection_index, weight in enumerate(weights):
        total_weight = weight.sum()
        effective_size = total_weight**2 / (weight @ weight) if total_weight else 0
        fields: dict[str, object] = {"galaxies": total_weight, "effective_galaxies": effective_size}
        kept_fraction = estimate_rate(weight > 0, table[0] > 0)
        if selection_index == _BEFORE:  # exactly 1, so it has no interval
            kept_fraction = Estimate(value=kept_fraction.value)
        if total_weight:
            mean_weight, *biases = _bootstrap_statistics(
                weight * powers, effective_size >= MIN_BOOTSTRAP_ROWS
            )
            if selection_index == _WEIGHTED:
                kept_fraction = mean_weight
            means, widths = _compute_means_and_widths(powers @ weight)
            counts, _ = np.histogram(redshift, grid, weights=weight)
            variances, _ = np.histogram(redshift, grid, weights=weight**2)
            fields["true"] = Distribution(
                mean=means[0],
                width=widths[0],
                below=weight[redshift < bounds[0]].sum() / total_weight,
                above=weight[redshift > bounds[1]].sum() / total_weight,
                density=(counts / total_weight / np.diff(grid)).tolist(),
            )
            density_error = np.sqrt(variances.clip(0)) / total_weight / np.diff(grid)
            fields["true_density_error"] = density_error.tolist()
            fields["photoz_bias"] = Bias(mean=biases[0], width=biases[1])
            if stacked_pdfs is not None:
                fields["stacked"] = _build_stacked_distribution(
                    stacked_pdfs[selection_index], grid, bounds, means[2], widths[2]
                )
                fields["stacked_bias"] = Bias(mean=biases[2], width=biases[3])
        selections.append(Selection.model_validate(fields | {"kept": kept_fraction}))
    before, cut, weighted = selections
    return TomographicBin(low=bounds[0], high=bounds[1], before=before, cut=cut, weighted=weighted)


def _build_stacked_distribution(
    stacked_pdf: Array, grid: Array, bounds: tuple[float, float], mean: float, width: float
) -> Distribution:
    fractions = np.pad(stacked_pdf / stacked_pdf.sum(), (0, len(grid) - 1 - len(stacked_pdf)))
    below, below_upper_edge = np.interp(bounds, grid, [0, *fractions.cumsum().clip(0, 1)])
    density = (fractions / np.diff(grid)).tolist()
    return Distribution(
        mean=mean, width=width, below=below, above=1 - below_upper_edge, density=density
    )


def _compute_means_and_widths(sums: Array) -> tuple[Array, Array]:
    """`sums` holds the sum of weights, then the sums of z and z^2 of each n(z)."""
    means, squares = sums[1::2] / sums[0], sums[2::2] / sums[0]
    return means, np.sqrt(np.maximum(squares - means**2, 0))


def _compute_statistics(sums: Array) -> Array:
    """The mean weight, then each estimate's bias of the mean and of the width."""
    means, widths = _compute_means_and_widths(sums[1:])
    biases = np.stack([means[1:] - means[0], widths[1:] - widths[0]], axis=1)
    return np.concatenate([[sums[1] / sums[0]], *biases])


def _bootstrap_statistics(terms: Array, compute_intervals: bool) -> list[Estimate]:
    """Outliers skew a bias, so the bootstrap is bias-corrected and accelerated (BCa)."""
    from scipy.stats import bootstrap

    rng = np.random.default_rng(0)
    block_indices = rng.permutation(terms.shape[1]) % _BLOCK_COUNT
    sums = np.array(
        [np.bincount(block_indices), *(np.bincount(block_indices, term) for term in terms)]
    )
    values = _compute_statistics(sums.sum(axis=1)).tolist()
    if not compute_intervals:
        return [Estimate(value=value) for value in values]

    def compute_resampled_statistics(blocks: Array, axis: int = -1) -> Array:
        return _compute_statistics(np.array([column[blocks].sum(axis) for column in sums]))

    with warnings.catch_warnings(action="ignore"):  # a constant statistic has no interval
        blocks = (np.arange(sums.shape[1]),)
        intervals = bootstrap(
            blocks, compute_resampled_statistics, n_resamples=_RESAMPLE_COUNT, rng=rng
        ).confidence_interval
    return [
        Estimate(value=value, interval=(low, high) if low <= high else None)
        for value, low, high in zip(values, *map(np.ravel, intervals), strict=True)
    ]
