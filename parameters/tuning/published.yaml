# The budget of the published comparison. It takes over an hour; with the same --out, it resumes.
model: resnet50
space: stock
threads: 1
trials: 6000
strategies: [bayesian, evolutionary]
checkpoints: 4
peers: [onnxruntime]
