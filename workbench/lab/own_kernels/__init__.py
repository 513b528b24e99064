"""A user's own kernel: its definition, its check, its generated code and its search space."""
