# Two strategies search TVM's own space, where there is much to find. It takes about three minutes on two cores.
model: resnet18
space: stock
threads: 1
trials: 100
strategies: [evolutionary, bayesian]
checkpoints: 2
peers: [onnxruntime]
