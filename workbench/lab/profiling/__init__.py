"""A program's time, kernel by kernel."""
