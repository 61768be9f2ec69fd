"""Checks of how ranks start and find each other."""
