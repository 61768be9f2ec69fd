"""Evidence of format 1 says in sentences what today's has in fields."""

import json
from dataclasses import replace

import pytest

from shardgate_compat.protocol import Crash, to_data
from shardgate_matrix.cells.cache import digest
from shardgate_matrix.matrix.evidence import read_folder
from tests.matrix.gate.helpers import CRASH, FAULT, PASS, UNCHECKED, demand, evidence

YOUNGER = "impact fix links place crash intermittent starts_at variant_kind releases"
STACKS = """rank 1 raised TypeError: no torch_compile
  File "/v/site-packages/transformers/trainer.py", line 7, in train
    self.wrap()
  File "/v/site-packages/accelerate/accelerator.py", line 9, in unwrap
    call()

rank 0 lost its connection to another rank
  File "/v/site-packages/torch/x.py", line 1, in wait
"""
RAISED = Crash(
    "TypeError", "no torch_compile", ("accelerate", "transformers"), "unwrap", "accelerate/accelerator.py:9"
)


@pytest.mark.parametrize(
    "result",
    [
        replace(CRASH, reason="Rank 1 raised TypeError: no torch_compile.", stacks=STACKS, crash=RAISED),
        replace(
            CRASH, reason="Rank 0 crashed: killed by SIGSEGV.", crash=Crash("SIGSEGV", "killed by SIGSEGV")
        ),
        replace(CRASH, reason="Rank 0 hung: late.", cause="hang", crash=Crash("", "late")),
        replace(CRASH, reason="Importing a raised OSError: b", cause="import", crash=Crash("OSError", "b")),
        replace(FAULT, reason=f"{FAULT.reason} It is intermittent: a second run passed.", intermittent=True),
        replace(FAULT, reason=f"{FAULT.reason} It starts at step 2.", starts_at=2),
        replace(FAULT, check="persistence", impact="cost"),
        replace(PASS, variant="bucket of 64 elements", variant_kind="bucket"),
        replace(UNCHECKED, reason="Not run, because ddp did not get through its first run.", cause="dropped"),
    ],
)
def test_it_reads_as_it_would_be_written_today(result, tmp_path):
    data = {"format": 1, "status": result.status, **to_data(evidence(demand(), result))}
    (old,) = data["results"]
    for name in YOUNGER.split():
        del old[name]
    old["cause"] = old["cause"] if result.status == "fault" else ""
    (tmp_path / "old.json").write_text(json.dumps({**data, "checksum": digest(data)}))
    assert [each.results for each in read_folder(tmp_path).files.values()] == [(result,)]
