from workbench.lab.trials.runner import open_function  # noqa: F401
