"""The options that choose a device. They are notebook parameters too, so this imports no TVM."""

from typing import Annotated

from pydantic import Field

from workbench.common.validation import Amount, Count, Declarations, MaybeText, Name, Text


class Devices(Declarations):
    rpc_key: MaybeText = Field(None, description="Run on the tracker's devices with this key")
    rpc_host: Name = Field("127.0.0.1", description="Where the RPC tracker is")
    rpc_port: Annotated[Count, Field(le=65535)] = Field(9190, description="The tracker's port")
    rpc_timeout: Annotated[Amount, Field(gt=0)] = Field(10.0, description="Seconds that one step on a device may take")
    opencl_device: Text = Field("", description="Part of a local OpenCL device's name; the first, GPUs first, if empty")
