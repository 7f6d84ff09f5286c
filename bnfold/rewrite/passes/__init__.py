"""The rewrite passes, which share the interface in base.py."""
