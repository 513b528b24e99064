"""Names and presets for targets, and what their hardware has."""
