"""The typed graph that most passes work on, and its reader from Relax."""
