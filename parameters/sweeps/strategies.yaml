notebook: tuning
grid:
  model: [resnet18, mobilenetv2]
  strategies: [bayesian, evolutionary]
  seed: [0, 1]
trials: 128
peers: [onnxruntime]
