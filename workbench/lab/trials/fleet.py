from workbench.lab.trials.timer import kernel_timer  # noqa: F401
