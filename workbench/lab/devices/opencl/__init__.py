"""This machine's OpenCL devices, through pyopencl."""
