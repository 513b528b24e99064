"""TVM's RPC tracker, and a local one with its servers."""
