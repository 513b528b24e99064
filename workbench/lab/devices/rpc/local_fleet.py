from workbench.lab.devices.tracker import local_fleet  # noqa: F401
