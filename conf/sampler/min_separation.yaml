# Clients take even turns.
name: min_separation
gap: null  # the fewest rounds from one turn to the next; null is client / cohort
