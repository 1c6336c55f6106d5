"""What all kernels share: the choice of kernel path, tile sizes, TMA descriptors and launches."""
