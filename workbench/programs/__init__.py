"""From a model to a checked program, of fixed or varying shapes."""
