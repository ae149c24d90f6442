"""lmhp-migrate: all that knows how earlier releases stored their runs."""
