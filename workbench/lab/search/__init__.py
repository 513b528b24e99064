"""Search strategies, and the loop that runs them on any objective or on recorded times."""
