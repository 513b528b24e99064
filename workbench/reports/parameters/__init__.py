"""The notebooks' parameters, and the files that hold them."""
