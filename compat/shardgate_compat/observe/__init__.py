"""Watches training from inside a rank."""
