from workbench.lab.timing.clock import in_turns  # noqa: F401
