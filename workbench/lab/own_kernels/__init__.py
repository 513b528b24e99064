"""A user's own kernel: its definition, its check on any device, what can be asked of it, and its tuning."""
