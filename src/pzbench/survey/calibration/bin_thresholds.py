"""One threshold for each tomographic bin, each tested on that bin's rows alone."""

import warnings
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.errors import InputError
from pzbench.common.settings import SplitSpec
from pzbench.common.spec import Spec
from pzbench.common.spec_files import override_spec
from pzbench.survey.calibration.risk_control import (
    BinGuarantee,
    InsufficientRowsError,
    RiskConstraint,
    RiskGuarantee,
)

# A test with this multiple of `RiskConstraint.min_trial_count` allows several COs.
_TRIAL_COUNT_FACTOR = 4
_MAX_CALIBRATION_FRACTION = 0.3


def enlarge_calibration_split(spec: Spec, redshift: Array, constraint: RiskConstraint) -> Spec:
    """Raise a default `split.calibration` until the smallest bin has enough rows to test.

    The true redshifts approximate z_phot, which does not exist before training.
    """
    if not constraint.bins or spec.split.calibration != SplitSpec().calibration:
        return spec
    row_counts = np.histogram(redshift, constraint.bins)[0]
    is_testable = _MAX_CALIBRATION_FRACTION * row_counts >= constraint.min_trial_count
    fractions = _TRIAL_COUNT_FACTOR * constraint.min_trial_count / row_counts[is_testable]
    fraction = min(fractions.max(initial=spec.split.calibration), _MAX_CALIBRATION_FRACTION)
    return override_spec(spec, {"split.calibration": round(float(fraction), 2)})


def find_bin_thresholds(
    constraint: RiskConstraint,
    find_bin_threshold: Callable[[int], tuple[RiskGuarantee, bool]],
    row_counts: Sequence[int],
    weight_fractions: Sequence[float],
) -> tuple[RiskGuarantee, bool]:
    """Combine the results of `find_bin_threshold`, which takes a bin's index.

    Returns the combined result, and whether every threshold is guaranteed and not estimated.
    """
    assert constraint.bins
    bins, is_guaranteed = [], True
    for index, (low, high) in enumerate(pairwise(constraint.bins)):
        guarantee, required_rows = None, None
        try:
            if not row_counts[index]:
                raise InsufficientRowsError(2 * constraint.min_trial_count)
            guarantee, is_bin_guaranteed = find_bin_threshold(index)
            is_guaranteed &= is_bin_guaranteed
        except InsufficientRowsError as error:
            required_rows = error.required_row_count
        bins.append(
            BinGuarantee(
                low=low,
                high=high,
                rows=row_counts[index],
                guarantee=guarantee,
                required_rows=required_rows,
            )
        )
    guarantees = [z_bin.guarantee for z_bin in bins if z_bin.guarantee]
    causes = "; ".join(z_bin.describe_failure() for z_bin in bins if not z_bin.guarantee)
    remedy = "Use wider `bins`, relax `max_co_rate` or `confidence`, or calibrate on more rows."
    if not guarantees:
        raise InputError(f"Cannot promise that {constraint}: {causes}. {remedy}")
    if causes:
        warnings.warn(
            f"Every galaxy is flagged in a bin where no threshold passed the test: {causes}. "
            f"{remedy}",
            stacklevel=1,
        )
    kept_fractions = [z_bin.guarantee.share_kept if z_bin.guarantee else 0 for z_bin in bins]
    # A guaranteed bin's `upper_bound` already assumes the worst case.
    worst_case_bound = max(entry.worst_case_bound or entry.upper_bound for entry in guarantees)
    has_worst_case_bound = any(entry.worst_case_bound for entry in guarantees)
    combined = RiskGuarantee(
        goal=constraint,
        threshold=max(entry.threshold for entry in guarantees),
        failures=sum(entry.failures for entry in guarantees),
        trials=sum(entry.trials for entry in guarantees),
        upper_bound=max(entry.upper_bound for entry in guarantees),
        share_kept=float(np.dot(kept_fractions, weight_fractions)),
        forecast_factor=min(entry.forecast_factor or 1 for entry in guarantees),
        failed_spectra=sum(entry.failed_spectra for entry in guarantees),
        worst_case_bound=worst_case_bound if has_worst_case_bound else None,
        bins=bins,
    )
    return combined, is_guaranteed
