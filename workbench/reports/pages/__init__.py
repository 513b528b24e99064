"""HTML reports, the index of runs, and the published site."""
