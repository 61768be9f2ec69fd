"""Models, rank bodies and arithmetic for the checks that bring a model of their own."""
