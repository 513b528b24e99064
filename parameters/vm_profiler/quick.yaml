model: resnet50
against: [unbound, onnxruntime]
