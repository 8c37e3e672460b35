"""The two ways in which the protocol says no."""


class Aborted(Exception):
    """The server cannot finish the round, and there is no sum."""


class Rejected(Exception):
    """A message was refused. The text holds no secret, so it may travel to the server."""
