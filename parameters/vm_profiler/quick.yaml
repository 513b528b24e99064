model: resnet18
against: [unbound, onnxruntime]
