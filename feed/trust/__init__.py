"""Signed feeds: TUF repositories whose one target is the catalog."""
