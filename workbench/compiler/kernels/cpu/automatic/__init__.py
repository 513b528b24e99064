"""The schedule that a user's own function gets on a CPU."""
