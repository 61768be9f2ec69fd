"""The check `drift`: whether two **sides**, such as two releases, compute the same thing.

The side that runs first is the **lead**. It leaves a **trace** of its first steps in a folder. The other side
follows it: it gets the lead's weights before each step, its order of samples and its batches. So rounding
does not grow, a reshuffle hides nothing, and a change in one **stage** does not spread to the next.

Each of `protocol.catalog.STAGES` is a cause.
"""

from shardgate_compat.checks.command.drift.sides import check

__all__ = ["check"]
