# On a CPU with avx512_bf16, OpenVINO runs in bfloat16 beside the workbench's bfloat16 programs.
model: [resnet50, mobilenetv2, bert]
dtype: [float32, bfloat16]
runtimes: [workbench, openvino]
