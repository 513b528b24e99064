from workbench.lab.devices.tracker import Tracker  # noqa: F401
