"""Metrics of a photo-z and its flags. `None` means undefined."""

from dataclasses import dataclass

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.metrics.outlier_criteria import OutlierCriteria

type Masks = dict[str, Array]


@dataclass(frozen=True)
class Metric:
    label: str
    # For a rate, the names of the counts in its numerator and denominator.
    ratio: tuple[str, str] | None = None
    is_fraction: bool = False

    @property
    def is_percentage(self) -> bool:
        return self.is_fraction or self.ratio is not None


METRICS = {
    "outlier_rate": Metric("outliers", ("outliers", "galaxies")),
    "co_rate": Metric("COs", ("co", "galaxies")),
    "bias": Metric("bias"),
    "sigma_mad": Metric("sigma_MAD"),
    "sigma_iqr": Metric("sigma_IQR"),
    "rms": Metric("RMS"),
    "co_flagged": Metric("COs flagged", ("co_flagged", "co")),
    "no_flagged": Metric("NOs flagged", ("no_flagged", "no")),
    "no_flagged_z1": Metric("NOs flagged, z >= 1", ("no_flagged_z1", "no_z1")),
    "no_flagged_z2": Metric("NOs flagged, z >= 2", ("no_flagged_z2", "no_z2")),
    "precision": Metric("precision", ("co_flagged", "flagged")),
    "co_rate_after": Metric("COs after the cut", ("co_kept", "kept")),
    "auc": Metric("ROC AUC"),
    "pr_auc": Metric("PR AUC"),
    "no_lost_at_half": Metric("NOs lost for half of COs", is_fraction=True),
    "co_left_at_90": Metric("COs in the safest 90%", is_fraction=True),
}


def compute_upper_bound(count: Array | float, total: Array | float, confidence: float) -> Array:
    """Return the Clopper-Pearson upper bound on a rate. `scipy.stats` is slow to import."""
    from scipy.special import betaincinv

    return np.where(
        count < total, betaincinv(count + 1, np.maximum(total - count, 1e-9), confidence), 1.0
    )


def build_class_masks(
    is_co: Array, is_no: Array, redshift: Array, flagged: Array, kept: Array
) -> Masks:
    """Return the mask of the galaxies in each count."""
    no_z1, no_z2 = is_no & (redshift >= 1), is_no & (redshift >= 2)
    return {
        "galaxies": np.ones_like(is_co),
        "outliers": ~is_no,
        "co": is_co,
        "no": is_no,
        "no_z1": no_z1,
        "no_z2": no_z2,
        "flagged": flagged,
        "kept": kept,
        "co_flagged": is_co & flagged,
        "co_kept": is_co & kept,
        "no_flagged": is_no & flagged,
        "no_flagged_z1": no_z1 & flagged,
        "no_flagged_z2": no_z2 & flagged,
    }


def compute_metrics(
    outlier_criteria: OutlierCriteria, z_phot: Array, redshift: Array, score: Array, flagged: Array
) -> tuple[dict[str, float | None], dict[str, int]]:
    """Return every entry of `METRICS`, and the counts that the rates are computed from."""
    is_co = outlier_criteria.is_co(z_phot, redshift)
    is_no = outlier_criteria.is_no(z_phot, redshift)
    return compute_metrics_from_masks(
        build_class_masks(is_co, is_no, redshift, flagged, ~flagged), z_phot, redshift, score
    )


def compute_metrics_from_masks(
    masks: Masks, z_phot: Array, redshift: Array, score: Array
) -> tuple[dict[str, float | None], dict[str, int]]:
    counts = {name: int(np.count_nonzero(mask)) for name, mask in masks.items()}
    values: dict[str, float | None] = dict.fromkeys(METRICS)
    for name, metric in METRICS.items():
        if metric.ratio and counts[metric.ratio[1]]:
            values[name] = counts[metric.ratio[0]] / counts[metric.ratio[1]]
    if counts["galaxies"] and not np.isnan(redshift).any():
        error = (z_phot.astype(np.float64) - redshift) / (1 + redshift)
        lower, median, upper = np.quantile(error, [0.25, 0.5, 0.75])
        values["bias"] = float(error.mean())
        values["sigma_mad"] = float(
            1.4826 * np.median(np.abs(error - median), overwrite_input=True)
        )
        values["sigma_iqr"] = float((upper - lower) / 1.349)
        values["rms"] = float(np.sqrt(np.mean(error**2)))
    if 0 < counts["co"] < counts["galaxies"]:
        values |= _compute_ranking_metrics(score, masks["co"], masks["no"])
    return values, counts


def _compute_ranking_metrics(score: Array, is_co: Array, is_no: Array) -> dict[str, float | None]:
    """Return the metrics that need no threshold. scikit-learn is too slow for a bootstrap."""
    co_scores, other_scores = np.sort(score[is_co]), np.sort(score[~is_co])
    sorted_scores, safest_count = np.sort(score), int(0.9 * len(score))
    # The safest rows are those below the cutoff, and the first of those that equal it.
    cutoff = sorted_scores[safest_count]
    tied_rows = np.flatnonzero(score == cutoff)[: safest_count - sorted_scores.searchsorted(cutoff)]
    safest_co_count = co_scores.searchsorted(cutoff) + is_co[tied_rows].sum()
    lower_counts = np.searchsorted(other_scores, co_scores, "left")
    lower_or_tied_counts = np.searchsorted(other_scores, co_scores, "right")
    # Precision at each CO's own score, with ties flagged together.
    true_positive_counts = len(co_scores) - np.searchsorted(co_scores, co_scores)
    flagged_counts = len(sorted_scores) - np.searchsorted(sorted_scores, co_scores)
    return {
        "auc": float(np.mean(lower_counts + lower_or_tied_counts) / 2 / len(other_scores)),
        "pr_auc": float(np.mean(true_positive_counts / flagged_counts)),
        "no_lost_at_half": float(np.mean(score[is_no] >= np.median(co_scores)))
        if is_no.any()
        else None,
        "co_left_at_90": float(safest_co_count / safest_count),
    }
