"""A training catalog with its split, its scaling and the detector of covariate shift from it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.errors import InputError
from pzbench.common.galaxies.catalog import Catalog
from pzbench.common.galaxies.dataset import Dataset
from pzbench.common.galaxies.scaling import Scaling
from pzbench.common.spec import Spec
from pzbench.survey.calibration.scored_sample import MIN_GROUP_SIZE
from pzbench.survey.fitting.anonymization import round_scaling
from pzbench.survey.shift.reference import PhotometryReference
from pzbench.survey.shift.shift_detection import ShiftDetector
from pzbench.survey.shift.support import Support


@dataclass(frozen=True)
class TrainingSet:
    spec: Spec
    catalog: Catalog
    dataset: Dataset
    is_scorable: Array  # training uses repeated rows too, but each galaxy is scored once

    @classmethod
    def from_dataset(
        cls, spec: Spec, catalog: Catalog, dataset: Dataset, is_scorable: Array
    ) -> Self:
        """Round the scaling of `dataset`, which a model file stores."""
        galaxy_count = np.count_nonzero(is_scorable[dataset.training_rows])
        if galaxy_count < MIN_GROUP_SIZE:
            raise InputError(
                f"{catalog.name} has too few distinct galaxies to train on: {galaxy_count}, "
                f"and the minimum is {MIN_GROUP_SIZE}. Add more, or check the ID column."
            )
        scaling = round_scaling(dataset.inputs.scaling, spec.scaling == "minmax")
        dataset = replace(dataset, inputs=scaling.build_inputs(catalog))
        return cls(spec, catalog, dataset, is_scorable)

    @property
    def scaling(self) -> Scaling:
        return self.dataset.inputs.scaling

    def drop_unscorable(self, row_indices: Array) -> Array:
        return np.asarray(row_indices[self.is_scorable[row_indices]])

    @cached_property
    def shift_detector(self) -> ShiftDetector:
        """Fitted on first use, so that a plain fit can do so while a core is idle."""
        row_indices = self.drop_unscorable(self.dataset.training_rows)
        support = Support.fit(
            self.dataset.inputs.take(row_indices), self.catalog.error_column_count
        )
        reference = PhotometryReference.fit(self.catalog.take(row_indices), self.scaling)
        return ShiftDetector(self.spec.catalog, self.scaling, support, reference)
