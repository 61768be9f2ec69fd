"""Finds the tests that exist only on a larger machine than any job has, as after a filter on parameters."""

from __future__ import annotations

from collections.abc import Sequence

from shardgate_compat.audit.record import Entry, Record

LARGE, LARGER = "16xB200", "32xB200"


def added_cases(records: Sequence[Record], large: Record) -> dict[str, Entry]:
    """What the large machine collects, and none of the jobs' `records` has."""
    collected = [_cases_by_function(record) for record in records]
    found: dict[str, Entry] = {}
    for function, cases in _cases_by_function(large).items():
        known = [job[function].keys() for job in collected if function in job]
        # Where a job's cases are replaced and not added to, their ids only describe the machine.
        if not known or any(tests <= cases.keys() for tests in known):
            found |= {test: entry for test, entry in cases.items() if all(test not in job for job in known)}
    return found


def without_endless(
    added: dict[str, Entry], records: Sequence[Record], large: Record, larger: Record
) -> dict[str, Entry]:
    """Cases that go on growing are made from the GPU count. No machine has them all, so a job's will do."""
    before, after = _cases_by_function(large), _cases_by_function(larger)
    collected = {function for record in records for function in _cases_by_function(record)}
    endless = {
        name for name in collected & before.keys() if before[name].keys() != after.get(name, {}).keys()
    }
    return {test: entry for test, entry in added.items() if test.partition("[")[0] not in endless}


def _cases_by_function(record: Record) -> dict[str, dict[str, Entry]]:
    found: dict[str, dict[str, Entry]] = {}
    for entry in record.entries:
        if entry.test.partition("::")[2]:
            found.setdefault(entry.test.partition("[")[0], {})[entry.test] = entry
    return found
