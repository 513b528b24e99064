"""An OpenCL program as a plain list of calls, for running it without TVM's OpenCL runtime, which the wheel lacks."""

import pydantic

CALLS, CONSTANTS = LAUNCH_FILES = ("calls.json", "constants.npz")


class Calls(pydantic.BaseModel):
    """Tensors are numbered. A kernel's parameters give each its shape and memory scope."""

    inputs: list[int] = []  # then the weights
    outputs: list[int] = []
    shapes: list[list[int]] = []  # of the outputs. The first release's kernels gave them theirs
    calls: list[tuple[str, list[int]]] = []
    unsupported: str | None = None
