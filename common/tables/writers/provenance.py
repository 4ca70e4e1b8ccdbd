"""The provenance entries in an output's metadata."""

from collections.abc import Mapping

type Provenance = Mapping[str, str | float | bool]

# Valid FITS keywords, so that the keys are the same in every format and survive a conversion.
PROVENANCE_KEYS = {
    "MODELSHA": "",  # A FITS card that holds 64 digits has no space for a comment.
    "THRESH": "co_score threshold of co_flag",
    "BINTHRES": "",  # Only for a promise in each tomographic bin.
    "PROMISE": "",
    "ACCSHIFT": "whether --accept-shift was given",
    "CHECKED": "whether the catalog passed the shift check",
}
"""Each key, with its FITS comment."""


def encode_provenance(provenance: Provenance) -> dict[str, str]:
    """For metadata that holds only strings, as Arrow's and HATS's do."""
    return {key: str(value) for key, value in provenance.items()}
