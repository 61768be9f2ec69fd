"""One verdict from the matrix, the audit and the version check.

``inputs`` runs and reads, ``decision`` decides without touching a file, and ``verdict`` is the outcome.
"""
