"""What runs outside the environments under test. Nothing here imports torch."""
