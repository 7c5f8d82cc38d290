"""The code that runs on the GPU. Upper-case arguments are fixed when a kernel is compiled."""
