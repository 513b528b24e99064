"""Networks and operators by name or from a file, each with example inputs and a reference."""
