"""What exists, and what fits. Nothing in this package touches a GPU."""
