model: resnet50
against: [unbound, float16_acc32, one_thread, onnxruntime]
rounds: 51
top: 10
