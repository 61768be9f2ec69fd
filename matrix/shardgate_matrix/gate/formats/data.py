"""The verdict as JSON."""

from __future__ import annotations

from shardgate_compat.protocol import to_data
from shardgate_matrix.audit.outcome import audit_data
from shardgate_matrix.bump.results import bump_data
from shardgate_matrix.check.report import SCHEMA
from shardgate_matrix.common.files import json_text
from shardgate_matrix.gate.verdict import GateVerdict


def as_json(verdict: GateVerdict) -> str:
    checkout = verdict.checkout
    data = {
        "schema": SCHEMA,
        "status": verdict.status,
        "commit": checkout.commit,
        "dirty": checkout.dirty,
        "time": checkout.now.isoformat(timespec="seconds"),
        "parts": {part.part: part.status for part in verdict.parts},
        "blockers": [
            {**vars(blocker), "fault": blocker.fault and blocker.fault.number} for blocker in verdict.blockers
        ],
        "cells": [
            {
                "cell": cell.spec.name,
                "profile": cell.profile,
                "status": cell.status,
                "computes": verdict.sameness.letters.get((cell.spec.name, cell.profile)),
                "faults": cell.faults,
                "gaps": cell.gaps,
                "evidence": [
                    {"task": record.unit.task, "config_hash": record.inputs.config}
                    | {
                        name: getattr(record, name)
                        for name in ("commit", "dirty", "time", "device", "gpus", "versions")
                    }
                    for record in cell.evidence
                ],
            }
            for cell in verdict.cells
        ],
        "results": [
            {
                **to_data(seen.evidence.unit),
                **to_data(seen.result),
                "repeat": seen.repeat,
                "fault": fault.number,
                "waiver": fault.waiver and fault.waiver.place,
            }
            for fault in verdict.faults
            for seen in fault.sightings
        ],
        "drift": verdict.sameness.data,
        "drafts": [fault.draft for fault in verdict.faults if fault.draft],
        "waivers": [
            {
                **to_data(use.waiver),
                "expires": str(use.waiver.expires),
                "state": use.state,
                "remark": use.remark,
            }
            for use in verdict.waivers
        ],
        "audit": verdict.audit and audit_data(verdict.audit),
        "bump": verdict.bump and bump_data(verdict.bump),
        "notes": verdict.notes,
    }
    return json_text(data)
