# A comparison of strategies that can be published. It takes hours.
model: resnet50
trials: 2000
strategies: [bayesian, evolutionary, random]
repeats: 3
population: 512
peers: [pytorch, onnxruntime, openvino, stock_tvm]
rounds: 41
