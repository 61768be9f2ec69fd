"""The checks of a user's own command. Each has ``check(case)``, which gives a verdict or raises."""
