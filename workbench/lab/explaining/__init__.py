"""Says what limits a kernel on this CPU, and what to try."""
