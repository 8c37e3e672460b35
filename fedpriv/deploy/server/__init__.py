"""The operator's side of a deployment: the roster, the gateway and the runs."""
