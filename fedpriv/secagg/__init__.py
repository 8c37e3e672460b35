"""Ways to sum the clients' vectors: in the clear, as secure aggregation would, or by its real protocol."""

from fedpriv.core.components import Registry
from fedpriv.secagg.base import Aggregation

AGGREGATIONS: Registry[Aggregation] = Registry(
    "secagg",
    {
        "simulated": "fedpriv.secagg.open_sum:Simulated",
        "protocol": "fedpriv.secagg.masked_sum:Masked",
        "none": "fedpriv.secagg.open_sum:Plain",
    },
)
