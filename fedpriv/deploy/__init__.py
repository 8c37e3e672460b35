"""Real devices: a federation's keys and server, and each device's policy and ledger. See docs/deployment.md."""
