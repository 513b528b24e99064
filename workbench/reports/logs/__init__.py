"""Readers of tuning logs. They treat a log as data, and never import TVM."""
