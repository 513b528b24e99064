"""Where code runs: this CPU, a GPU, an RPC server or an emulator, always from a worker process."""
