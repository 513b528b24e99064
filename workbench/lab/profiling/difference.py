from workbench.lab.profiling.profile import LayerTimes, layer_difference  # noqa: F401
