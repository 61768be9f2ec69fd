"""Rank 0 runs the plan and passes on its events, so that every worker reports the same results."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from shardgate_compat.protocol import BadInput, Event, Finished, Plan, Refused
from shardgate_compat.protocol.verdict import Verdict
from shardgate_compat.ranks import Launcher
from shardgate_compat.worker.jobs import missing_device, run_jobs
from shardgate_compat.worker.torchrun.channel import Channel, ChannelLost
from shardgate_compat.worker.torchrun.launcher import Order, TorchrunLauncher

#: How many deadlines the workers wait for each other at the start. One may be building its environment.
_MEETING_DEADLINES = 5


def run_together(
    plan: Plan, versions: dict[str, str], local: Launcher, obstacles: dict[int, Verdict]
) -> Iterator[Event]:
    """As `run_jobs`. If a worker is lost the others exit, which leaves what has no result unchecked."""
    # Before the channel's threads exist, and so that no deadline runs during another host's imports.
    _ = local.method
    try:
        channel = Channel(_MEETING_DEADLINES * plan.deadline)
        launcher = TorchrunLauncher(local, channel)
        facts = _facts(plan, versions, obstacles)
        if channel.rank:
            channel.send(facts, 0)
            yield from _follow(channel, launcher)
            return
        if reason := _disagreement(facts, [channel.receive(rank) for rank in range(1, channel.world)]):
            obstacles = dict.fromkeys(range(len(plan.jobs)), Verdict("unchecked", reason))
        yield from _lead(channel, run_jobs(plan, launcher, obstacles))
    except ChannelLost as lost:
        raise SystemExit(str(lost)) from None


def _facts(plan: Plan, versions: dict[str, str], obstacles: dict[int, Verdict]) -> dict[str, object]:
    """What must be alike on all hosts, for a verdict to be about one set of versions."""
    return {
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "options or config": replace(plan, directory=""),
        "jobs that cannot start": sorted(obstacles),
        "GPUs": any(missing_device(job, plan) for job in plan.jobs),
    }


def _disagreement(own: dict[str, object], others: list[dict[str, object]]) -> str:
    for rank, theirs in enumerate(others, start=1):
        for name, value in own.items():
            if theirs[name] != value:
                detail = f": {theirs[name]} against {value}" if isinstance(value, str) else ""
                return f"Rank {rank} differs from rank 0 in its {name}{detail}."
    return ""


def _lead(channel: Channel, events: Iterator[Event]) -> Iterator[Event]:
    def announce(event: Event) -> None:
        for rank in range(1, channel.world):
            channel.send(event, rank)

    try:
        for event in events:
            announce(event)
            yield event
    except BadInput as error:
        announce(Refused(str(error)))
        raise
    announce(Finished())


def _follow(channel: Channel, launcher: TorchrunLauncher) -> Iterator[Event]:
    while True:
        match message := channel.receive(0):
            case Order():
                channel.send(launcher.take_part(message), 0)
            case Refused():
                raise BadInput(message.message)
            case Finished():
                return
            case _:
                yield message
