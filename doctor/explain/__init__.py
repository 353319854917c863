"""Reading a log: reader (text) -> scan (matching lines) -> facts -> rules (leads) -> reason (ranked findings)."""
