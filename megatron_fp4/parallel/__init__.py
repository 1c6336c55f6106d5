"""Process groups, and the collectives that move data. None of them adds forward results."""
