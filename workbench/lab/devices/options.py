"""The options that choose a device. They are notebook parameters too, so this imports no TVM."""

from typing import Annotated

from pydantic import Field

from workbench.common.validation import Amount, Count, Declarations, MaybeText, Name, Text


class Devices(Declarations):
    rpc_key: MaybeText = None
    rpc_host: Name = "127.0.0.1"
    rpc_port: Annotated[Count, Field(le=65535)] = 9190
    rpc_timeout: Annotated[Amount, Field(gt=0)] = 10.0  # seconds for one step on a device
    opencl_device: Text = ""  # part of a local device's name


class TimingOptions(Devices):
    rounds: Annotated[Count, Field(ge=3)]
