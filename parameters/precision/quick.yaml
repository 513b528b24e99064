# A small model with random weights, so nothing is downloaded.
model: multilayer_perceptron
batch: 64
trials: 2
peers: [openvino]
rounds: 7
