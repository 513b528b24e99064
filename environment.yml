# Native tools, and CPU builds of PyTorch. pyproject.toml names the Python packages, and requirements.lock pins them.
name: tvm-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pytorch=2.13.0=cpu*
  - torchvision=0.28.0=cpu*
  - lld=22
  - llvm-tools=21
  - pocl-cpu=7.1
  - pyopencl=2026.1.1
