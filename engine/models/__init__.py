"""Models: which exist, what they need of a machine, and how they get onto it."""
