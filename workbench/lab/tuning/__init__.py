"""Tunes a model or a kernel: searches, confirms the winners, and stores them."""
