"""The card and its libraries: context, streams, memory, compiled kernels, graphs and cuBLAS."""
