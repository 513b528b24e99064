"""Generating text with a Hugging Face causal model."""
