# BERT is compiled once, and timed at each length.
model: bert
runtimes: [workbench, onnxruntime, pytorch]
sizes: [1, 7, 33, 128, 300]
vary: sequence_length
