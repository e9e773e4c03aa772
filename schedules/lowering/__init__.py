"""From scheduled TVM functions to CUDA source."""
