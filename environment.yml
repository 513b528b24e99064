# Native tools, and CPU builds of PyTorch. pyproject.toml owns the Python dependencies.
name: tvm-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pytorch=*=cpu*
  - torchvision=*=cpu*
  - lld
  - llvm-tools
  - pocl-cpu
  - pyopencl
