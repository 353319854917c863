"""Getting an engine running: the install store, the driver child, models, adapters and serving."""
