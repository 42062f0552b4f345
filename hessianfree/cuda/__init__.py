"""What the nets need of a GPU: the driver, the backend on it, and other libraries' arrays.

What users call is in `hessianfree.gpu`. A plain ``cuda`` is NVIDIA's package, and not this one.
"""
