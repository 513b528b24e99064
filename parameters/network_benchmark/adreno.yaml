# Built and exported for an Android RPC server. With run_networks on, they also run on the local OpenCL device.
model: [mobilenetv1, resnet50, inceptionv3, vgg16, mobilenetv3_ssdlite, deeplabv3]
target: adreno
dtype: [float32, float16, float16_acc32]
runtimes: workbench
run_networks: false
