"""Finds the tests that run on no GPU configuration.

The gate calls one function, inside `open_project`::

    from shardgate_matrix.audit.run import audit_project

    def audit_project(project: Project, *, run: bool, progress: Callable[[str], None]) -> Audit

It judges the records (``*.audit``) and JUnit files (``JOB.COMMIT*.xml``) in ``project.evidence``. With `run`,
it first runs each job that has none and whose profile this machine is. Without, it runs no test.

Either way it asks for proof. A job with no fresh report is a gap, and so is a test that is only predicted
to run. A report is fresh if it carries today's digest of the code, or the commit of a clean checkout.
It raises `BadInput` for a wrong ``[tool.shardgate.audit]``. A report that cannot be read is a gap.
"""
