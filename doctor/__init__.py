"""The machine and the person: probes, checks, cures, log reading, the setup flow and its views."""

__version__ = "0.1.0"
