"""`setup` on a full screen: one more view of the flow in `doctor.flow`."""
