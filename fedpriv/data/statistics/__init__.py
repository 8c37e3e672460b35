"""Private statistics: a schema, and a description of the data, from noisy and thresholded histograms.

`shape` holds what is public. Each step's `questions` follow from it and from what earlier steps released.
Clients compute their `answers`, and the server turns the noisy sum into the next `release`.
"""

from fedpriv.data.statistics.budget import STEPS, budget_share, usable
from fedpriv.data.statistics.findings import findings, lines
from fedpriv.data.statistics.release import client_size
from fedpriv.data.statistics.shape import describe
from fedpriv.data.statistics.to_schema import schema_from, schema_notes

__all__ = [
    "STEPS",
    "budget_share",
    "client_size",
    "describe",
    "findings",
    "lines",
    "schema_from",
    "schema_notes",
    "usable",
]
