"""What all kernels share: the kernel path, tile sizes, descriptors and launches."""
