"""What version 1 of the rules (release 0.1) did differently. Only a run that began under it comes here."""

from fedpriv.data.user_ids import (
    UserRule,
    released_user_keys,
    user_keys,
    without_number_formats,
    without_spaces,
)

BY_POSITION = (
    "This run began under release 0.1, which draws the hold-out, artificial clients, the public share, tiers "
    "and batch order by position: one user or record can change those of the others, outside the guarantee."
)
COLUMN_WIDE_PARSING = (
    "Release 0.1 reads a table's numbers and dates by what the whole column suggests: one cell can change how "
    "other users' cells are read, outside the guarantee."
)


def user_rule(rules: int, *, table: bool = False, ids_from_table: bool = False) -> UserRule:
    """Version 1 kept `Ann Lee` and `AnnLee` apart in a table, and `1,234` and `1234` apart outside one."""
    if rules == 1 and table:
        return without_number_formats
    if rules == 1:
        return released_user_keys if ids_from_table else without_spaces
    return user_keys
