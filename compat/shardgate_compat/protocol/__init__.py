"""The plan that is sent into an environment and the events that come back. Imports no torch.

The worker is started as ``python -m shardgate_compat.worker.main PLAN EVENTS``. PLAN is one JSON document.
EVENTS gains one JSON line an event, so whatever finished survives a worker that is killed.
"""

from shardgate_compat.protocol.crash import Crash
from shardgate_compat.protocol.data import from_data, to_data
from shardgate_compat.protocol.events import (
    Event,
    Finished,
    Judged,
    Progress,
    Reads,
    Refused,
    Skipped,
    Started,
    decode_event,
    encode_event,
)
from shardgate_compat.protocol.plan import (
    Adjustment,
    Backend,
    BadInput,
    Device,
    Job,
    Plan,
    Precision,
    Setup,
    Side,
)
from shardgate_compat.protocol.results import Result
from shardgate_compat.protocol.verdict import Impact, Status, TensorError

__all__ = [
    "Adjustment",
    "Backend",
    "BadInput",
    "Crash",
    "Device",
    "Event",
    "Finished",
    "Impact",
    "Job",
    "Judged",
    "Plan",
    "Precision",
    "Progress",
    "Reads",
    "Refused",
    "Result",
    "Setup",
    "Side",
    "Skipped",
    "Started",
    "Status",
    "TensorError",
    "decode_event",
    "encode_event",
    "from_data",
    "to_data",
]
