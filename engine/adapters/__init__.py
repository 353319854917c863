"""One small adapter for each engine."""
