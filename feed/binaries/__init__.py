"""What a build really holds, read from its binaries without running them. Start at `measure`."""
