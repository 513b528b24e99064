"""Candidate schedules for one kernel."""
