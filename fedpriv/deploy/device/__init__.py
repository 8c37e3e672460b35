"""The device's side of a deployment: its policy, its admission check and its own ledger."""
