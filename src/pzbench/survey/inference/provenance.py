"""Which model, threshold and promise produced a set of flags."""

import json
from typing import IO

from pzbench.common.tables.writers.provenance import Provenance
from pzbench.survey.model_file import ModelCard


def read_checksum(model_stream: IO[bytes]) -> str:
    """The SHA-256 of the card and tensors, from the safetensors header of a valid model file."""
    header_size = int.from_bytes(model_stream.read(8), "little")
    return str(json.loads(model_stream.read(header_size))["__metadata__"]["sha256"])


def build_provenance(
    card: ModelCard, checksum: str, accept_shift: bool, unchecked: bool = False
) -> Provenance:
    """`card` has the threshold that was applied. `unchecked` means that no shift check ran."""
    if card.promise:
        promise = str(card.promise.goal)
    else:
        promise = f"none; estimate only: {card.aim.goal}" if card.aim else "none"
    bin_thresholds = ",".join(map(repr, card.bin_score_thresholds))
    return {
        "MODELSHA": checksum,
        "THRESH": card.score_threshold,
        **({"BINTHRES": bin_thresholds} if bin_thresholds else {}),
        "PROMISE": promise,
        "ACCSHIFT": bool(accept_shift),
        "CHECKED": not (accept_shift or unchecked),
    }
