"""What is known about GPUs, drivers and engines, as tables."""
