"""The units of record-level DP in a block of clients: its groups of examples, or else single examples."""

from dataclasses import dataclass

import numpy as np

from fedpriv.data.base import ClientBlock


@dataclass(frozen=True)
class PrivacyUnits:
    """Ordered by client. Examples of different clients are never one unit, whatever their group."""

    owners: np.ndarray
    """[units] the position in the block of each one's client."""
    starts: np.ndarray
    sizes: np.ndarray
    rows: np.ndarray
    """Unit u has the rows `rows[starts[u] : starts[u] + sizes[u]]` of the block's arrays."""

    @classmethod
    def of(cls, block: ClientBlock) -> "PrivacyUnits":
        owners, count = np.repeat(np.arange(len(block.clients)), block.sizes), len(block.rows)
        if block.groups is None or not count:
            return cls(owners, np.arange(count), np.ones(count, np.int64), block.rows)
        if len(block.groups) != len(block.y):
            raise ValueError("A block's `groups` must have one entry for each row of its `x` and `y`.")
        rows = block.rows[np.lexsort((block.groups[block.rows], owners))]
        groups = block.groups[rows]
        starts = np.flatnonzero(np.r_[True, (groups[1:] != groups[:-1]) | (owners[1:] != owners[:-1])])
        return cls(owners[starts], starts, np.diff(starts, append=count), rows)

    def rows_of(self, units: np.ndarray) -> np.ndarray:
        """One unit's after another's."""
        sizes = self.sizes[units]
        shift = np.repeat(self.starts[units] - (np.cumsum(sizes) - sizes), sizes)
        return self.rows[np.arange(len(shift)) + shift]
