"""Every reader either reads a damaged file or refuses it by name, and needs little memory to refuse one."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import tomlkit
from hypothesis import given, settings
from hypothesis import strategies as st

from shardgate_compat.audit.record import Entry, Record, encode
from shardgate_compat.protocol import BadInput
from shardgate_matrix.audit.exemptions import read_baseline
from shardgate_matrix.audit.names import Names
from shardgate_matrix.audit.reports import read_report
from shardgate_matrix.audit.settings import read_settings as audit_settings
from shardgate_matrix.bump.settings import read_settings as bump_settings
from shardgate_matrix.bump.survey import survey_project
from shardgate_matrix.config import load_config
from shardgate_matrix.gate.policy import read_policy
from shardgate_matrix.project.declaration import read_project
from shardgate_matrix.project.toml import read_toml
from tests.matrix.support import EXAMPLES, seeded

pytestmark = pytest.mark.usefixtures("empty_folder")
fuzzing = settings(seeded, max_examples=int(os.environ.get("SHARDGATE_FUZZ_EXAMPLES", "60")))

PYPROJECT = """
[project]
name = "sample"
version = "1.0"
dependencies = ["transformers>=4.50"]
[tool.shardgate]
models = ["llama"]
worlds = [2]
select = "minors"
cells = [{ as-of = 2025-06-30, torch = "2.3.0" }]
exclude = [{ transformers = ">=5" }]
packages = { transformers = "project", deepspeed = ["0.18.9", ">=0.19"] }
[tool.shardgate.audit]
gpus = { Mine = { capability = "8.6", memory = 24 } }
jobs = [{ profile = "2xMine", pytest = "-k 'a b'", cell = { torch = "2.3.0" }, env = { A = "1" } }]
accept = [{ tests = "a.py", reason = "Known.", expires = 2030-01-01 }]
[tool.shardgate.bump]
files = ["a.txt"]
skip = ["index"]
[tool.shardgate.gate]
require = ["matrix"]
[[tool.shardgate.gate.waivers]]
check = "loss"
subject = "trainer"
model = "llama"
cause = "values"
versions = "transformers<5"
reason = "Known."
expires = 2030-01-01
"""
JUNIT = """<testsuites><testsuite><testcase classname="tests.test_a.TestB" name="test_c[1]">
<skipped type="pytest.skip" message="why">a.py:3: why</skipped></testcase><testcase name="tests.test_d">
<skipped message="collection skipped">('d.py', 2, 'Skipped: why')</skipped></testcase>
</testsuite></testsuites>"""


def read_tables(path):
    project = read_project(read_toml(path, path.name))
    return audit_settings(project), read_policy(project.document), bump_settings(project.document)


def read_tests(path):
    return list(read_report(path, ()).entries(Names(["tests/test_a.py::TestB::test_c[1]"])))


READERS = {
    "pyproject.toml": (PYPROJECT, read_tables),
    "ds.json": ((EXAMPLES / "ds_config.json").read_text(), load_config),
    "run.xml": (JUNIT, read_tests),
    "run.audit": (encode(Record((Entry("a.py::test_b", "skipped", "why", "a.py", 3),), "cpu")), read_tests),
    "baseline.json": ('{"format": 1, "known": ["a.py::test_b unknown"], "ran": ["a.py"]}', read_baseline),
    "setup.cfg": ("[metadata]\nname = a\nversion = attr: a.__version__\n", lambda _: survey_project(Path())),
    "setup.py": ("V = '1.0'\nsetup(name='a', version=V, packages=['a'])\n", lambda _: survey_project(Path())),
}
ODD = st.sampled_from(
    [
        "",
        " ",
        "auto",
        "a\0b",
        "../..",
        "'",
        "é" * 300,
        "1.0",
        -1,
        0,
        2**62,
        0.5,
        float("nan"),
        True,
        [],
        [[]],
        {},
    ]
) | st.sampled_from([[1, "a"], {"a": {}}, [{}], ["", ""], float("inf")])


def read_or_refuse(name, content):
    Path(name).write_bytes(content)
    try:
        assert READERS[name][1](Path(name)) is not None
    except BadInput as error:
        assert name in str(error)


def places(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from places(value)


@pytest.mark.parametrize("name", READERS)
def test_the_samples_are_valid(name):
    Path(name).write_text(READERS[name][0])
    assert READERS[name][1](Path(name))


@pytest.mark.parametrize("name", READERS)
@fuzzing
@given(
    at=st.integers(0, 999),
    cut=st.integers(0, 9),
    inserted=st.binary(max_size=3) | st.text("{}[]():,=.'\"\\/<>&#-\n a19", max_size=4).map(str.encode),
)
def test_damaged_bytes(name, at, cut, inserted):
    content = READERS[name][0].encode()
    at %= len(content)
    read_or_refuse(name, content[:at] + inserted + content[at + cut :])


@pytest.mark.parametrize("name", ["pyproject.toml", "ds.json", "run.audit", "baseline.json"])
@fuzzing
@given(at=st.integers(0, 999), value=ODD)
def test_a_value_of_another_kind(name, at, value):
    text, is_toml = READERS[name][0], name.endswith(".toml")
    tree = tomlkit.loads(text).unwrap() if is_toml else json.loads(text)
    found = list(places(tree))
    holder, key = found[at % len(found)]
    holder[key] = value
    read_or_refuse(name, (tomlkit.dumps(tree) if is_toml else json.dumps(tree)).encode())


@pytest.mark.parametrize("damage", ["large", "deep"])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ds.json", "check ds.json"),
        ("ds.yaml", "check ds.yaml"),
        ("pyproject.toml", "matrix list"),
        ("setup.py", "bump check"),
        ("run.xml", "audit --junit run.xml"),
        ("run.audit", "audit --junit run.audit"),
        ("baseline.json", "audit --baseline baseline.json"),
    ],
)
def test_what_is_past_the_limits_is_refused_in_little_memory(name, arguments, damage):
    start = {"toml": "a = ", "py": "a = ", "yaml": "a: "}.get(name.partition(".")[2], "")
    Path(name).write_text(
        "<testsuites>" * 20_000 if name == "run.xml" else start + "[" * 20_000 + "]" * 20_000
    )
    if damage == "large":
        os.truncate(name, 8 << 30)  # It takes no space.
    done = subprocess.run(
        [sys.executable, "-m", "shardgate_matrix", *arguments.split()],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (256 << 20, 256 << 20)),
    )
    assert done.returncode == 2 and name in done.stderr and "Traceback" not in done.stderr
