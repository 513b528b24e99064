"""The one clock and timing loop, and the table of their results."""
