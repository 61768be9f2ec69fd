"""One verdict from the matrix, the audit and the version check.

``gathering`` runs and reads, ``judging`` decides without touching a file, and ``verdict`` is the outcome.
"""
