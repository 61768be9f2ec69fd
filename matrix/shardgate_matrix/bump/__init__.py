"""Whether a project's version may be released, which one may, and writing it.

The whole check of one project is one call::

    from shardgate_matrix.bump.check import check_version

    check_version(folder: Path, version: str | None = None) -> BumpReport

`folder` is the project's own, and need not be the working directory. Without `version`, the one that the
project states is checked. It raises `BadInput` for a file or setting that cannot be read. All else, such as
no git or an index that is down, is an ``unchecked`` result. `BumpReport` is in ``results``.
"""
