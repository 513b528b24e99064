from workbench.lab.devices.cuda import check_cuda  # noqa: F401
