"""The array type, dataclasses of per-row arrays, and a digest of arrays."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]


@dataclass(frozen=True)
class RowArrays:
    """A dataclass whose array fields each have one row per galaxy."""

    def take(self, row_indices: Array) -> Self:
        # Fancy indexing would convert column-major arrays to row-major, which is slow.
        selected_arrays: dict[str, Any] = {
            name: array[row_indices]
            if array.flags.c_contiguous
            else array.T.take(row_indices, axis=-1).T
            for name, array in vars(self).items()
            if isinstance(array, np.ndarray)
        }
        return replace(self, **selected_arrays)

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Concatenate the rows of one or more `batches`, in order."""
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(batch, name) for batch in batches])
            for name, array in vars(batches[0]).items()
            if isinstance(array, np.ndarray)
        }
        return replace(batches[0], **arrays)


def compute_digest(*arrays: Array) -> str:
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(f"{array.dtype.str}{array.shape}".encode())
        hasher.update(np.ascontiguousarray(array).data)
    return hasher.hexdigest()[:16]


def retain_freed_memory() -> None:
    """Let temporary arrays reuse freed pages, instead of faulting new ones in for every block.

    glibc raises its mmap and trim thresholds to the size of the largest mapping that was freed,
    up to 32 MiB (see mallopt(3)). This array is never touched, so it uses no memory.
    """
    np.empty(31 * 2**20, np.uint8)
