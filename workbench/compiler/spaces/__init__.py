"""A kernel's search space, as a MetaSchedule task and as knobs."""
