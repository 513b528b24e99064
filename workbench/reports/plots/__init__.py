"""Plots, widgets and pages. They read tables and run folders, and never import TVM."""
