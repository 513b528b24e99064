"""Chooses a precision for each layer, within a budget for the loss."""
