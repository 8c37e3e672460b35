"""Progress, tables and exit statuses on a terminal."""
