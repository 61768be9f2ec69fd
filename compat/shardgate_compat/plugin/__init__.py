"""The pytest plugin: `@pytest.mark.ranks(1, 2, 4)` runs a test on that many ranks.

See docs/reference/plugin.md.
Every pytest run in an environment with shardgate loads `hooks`, which imports nothing heavy. The rest is
imported when a marked test is reached:

- in pytest's process, `runner` packs the test and its fixtures' values (`packing`, `patches`), launches the
  ranks, once or for each example (`search`), and turns their endings into a result (`failures`);
- on each rank, `body` imports the test's module (`importing`), unpacks the test and calls it.
"""

from shardgate_compat.plugin.deferred import per_rank

__all__ = ["per_rank"]

#: Names the file in which the plugin is to list what a suite reads.
READS_VARIABLE = "SHARDGATE_READS_FILE"
