# The three ways to call our code, beside PyTorch's own two.
model: [resnet18, bert]
runtimes: [workbench, workbench_backend, workbench_c, pytorch, torch_compile]
threads: 1
