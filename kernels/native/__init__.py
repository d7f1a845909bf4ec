"""What the C++ kernels share: their build, vector types and threads."""
