from workbench.lab.races.peers import onnx_layer_times  # noqa: F401
