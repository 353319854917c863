"""The setup flow. It prints nothing: it tells a `View` what happens, and asks it what to do."""
