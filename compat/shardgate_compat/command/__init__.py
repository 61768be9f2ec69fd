"""What the processes of a user's command work with, whichever libraries they use.

The worker gives each run an **order**. A **process** writes what it sees to its journal, from which the
worker reads a **recording**. The **pilot** ends the run, or steers it to answer one question. A launcher
**hands over** its program, so that the worker can start the ranks.
"""
