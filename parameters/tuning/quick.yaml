# ResNet-50 in a few minutes on two cores.
model: resnet50
trials: 48
strategies: [evolutionary, bayesian]
peers: [pytorch, onnxruntime]
