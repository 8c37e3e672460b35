"""Privacy events, the accountants that turn them into ε, and the ledger that stores them."""
