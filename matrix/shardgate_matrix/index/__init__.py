"""Which releases exist, and where they come from."""
