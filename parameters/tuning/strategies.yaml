# Three strategies on one operator, from random starts.
model: dense:128x768x768
threads: 1
trials: 64
strategies: [bayesian, evolutionary, random]
repeats: 3
start: random
peers: [onnxruntime]
