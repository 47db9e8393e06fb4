"""The GPU back end: Triton kernels and cuBLAS. No operation waits for the device.

All of it also runs on CPU tensors under Triton's interpreter, which is how CI checks it.
"""
