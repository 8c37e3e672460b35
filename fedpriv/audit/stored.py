"""What audits and exports write down. Nothing here loads torch."""

FORMAT = 1
FINDINGS = "audit.json"
BESIDE_RUN = "audit"
"""The folder, inside a run's, that holds the audit of that run."""
CAVEAT = (
    "A failed attack proves nothing: a stronger one may exist. Only the proven upper bound is a guarantee, and "
    "only a lower bound above it shows a bug."
)
