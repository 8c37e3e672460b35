"""What a given schema has cost, in the words of `not_covered`."""

import math

from fedpriv.data.preprocessing.schema import Schema

INFERRED_TABLE = (
    "The table's schema (columns, ranges, scales, categories and classes) was inferred from private rows "
    "without noise, and is outside the guarantee; a data.schema written from public knowledge avoids that."
)
_SEEDED = (
    "The schema comes from the statistics of a seeded experiment, which has no guarantee: whoever knows its seed "
    "can remove the noise."
)


def cost_caveats(schema: Schema) -> list[str]:
    return [
        _SEEDED
        if cost.experiment
        else "The schema comes from earlier private statistics, which spent "
        f"ε = {math.ceil(cost.epsilon * 100) / 100:g}, δ = {cost.delta:g} for each {cost.terms or cost.unit}. "
        "For anyone who is in both, that adds to this run's ε and δ. Where the two differ in unit, observer or "
        "adjacency, the sum holds only on the weaker terms."
        for cost in schema.cost
    ]
