from workbench.lab.devices.device import OwnCpu  # noqa: F401
