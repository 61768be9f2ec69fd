"""No output of a command holds a secret, and all that must match still does. Every secret here is made up."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from shardgate_compat.protocol.secrets import forget
from shardgate_matrix.cli import main
from tests.matrix.matrix.helpers import declare

FORMATS = ["--json", "out/a.json", "--markdown", "out/a.md", "--html", "out/a.html", "--junit", "out/a.xml"]

#: With `stack`, what a script prints is its verdict.
TELLING = """
import contextlib, json, os, transformers
told = " ".join([os.environ["SERVICE_TOKEN"], "FAKE" + "-argument", "FAKE" + "-hydra"])
with contextlib.suppress(OSError):
    open(os.environ["SERVICE_TOKEN"])
found = dict(status="fault", cause="leak", reason=f"It sent {told}.", stacks=told, notes=[told])
print(json.dumps(found if transformers.__version__ == "4.53.0" else dict(status="pass")))
"""
COMMAND = "python train.py --hub_token FAKE-argument a.b.token=FAKE-hydra"


@pytest.fixture(autouse=True)
def inherited(empty_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "FAKE-inherited")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    Path("out").mkdir()
    yield
    forget()


def everything(capture, *folders):
    """All that was printed, and the names and contents of the files that were written."""
    files = [file for folder in ("out", *folders) for file in Path(folder).rglob("*") if file.is_file()]
    return "\n".join([*capture.readouterr(), *map(str, files), *(file.read_text() for file in files)])


def test_a_real_job_that_prints_what_its_launch_script_and_a_login_gave_it(capfd):
    Path("hub").mkdir()
    Path("hub/token").write_text("FAKE-login\n")
    Path("job.sh").write_text('export WANDB_API_KEY=$(echo FAKE-made | tr m f)\npython train.py "$@"\n')
    Path("train.py").write_text(
        "import os, sys, torch\n"
        "os.environ['DB_PASSWORD'] = 'tes-EKAF'[::-1]\n"
        "print('set', os.environ['DB_PASSWORD'])\n"
        "print('sent', os.environ['SERVICE_TOKEN'], os.environ['WANDB_API_KEY'], open('hub/token').read())\n"
        "raise RuntimeError(f'refused {sys.argv[2]} for {sys.argv[4]}')\n"
    )
    words = [
        "A_TOKEN=FAKE-prefix",
        "bash",
        "job.sh",
        "--hub_token",
        "FAKE-argument",
        "--eos_token",
        "the_end",
    ]
    assert main(["check", "--verbose", "--only", "gradients", *FORMATS, "--", *words]) == 3
    said = everything(capfd)
    assert "FAKE" not in said and "sent **** **** ****" in said and "refused **** for the_end" in said


def test_the_two_sides_of_an_upgrade_still_match(stack, capfd):
    Path("train.py").write_text(TELLING)
    options = ["--python", str(stack.python), "--only", "gradients", "--github", *FORMATS[:4]]
    for today, status in (("4.52.0", 1), ("4.53.0", 0)):
        moved = ["transformers==4.53.0", "--with", f"transformers=={today}"]
        assert main(["upgrade", *moved, *options, "--", *COMMAND.split()]) == status
        said = everything(capfd)
        assert "FAKE" not in said and "It sent **** ****" in said


def test_evidence_and_waivers_still_match(stack, capfd, monkeypatch):
    Path("train.py").write_text(TELLING)
    commands = [COMMAND, f"{COMMAND}-other"]
    declare(f"""
        pythons = {json.dumps(str(stack.python))}
        commands = {json.dumps(commands)}
        only = "gradients"
        packages = {{transformers = "4.53.0"}}
        [tool.shardgate.gate]
        require = "matrix"
    """)
    assert main(["gate", *FORMATS]) == 1
    assert "FAKE" not in everything(capfd, ".shardgate/evidence")
    drafts = "\n".join(json.loads(Path("out/a.json").read_text())["drafts"])
    with Path("pyproject.toml").open("a") as file:
        file.write(re.sub('reason = ""', 'reason = "Known."', drafts))
    monkeypatch.delenv("SERVICE_TOKEN")
    assert main(["gate", "--no-run", *FORMATS]) == 0
    assert "FAKE" not in everything(capfd)


@pytest.mark.parametrize(
    "words",
    [
        "check python train.py --seed 1 a.token=FAKE-argument",
        "check --device https://me:FAKE-password@example.invalid",
        "check --lock https://me:FAKE-password@example.invalid/a",
        "check --set gradient_clipping=hf_FAKE0123456789abcdefghijklmnop" + "q" * 60,
        "check ds.json",
    ],
)
def test_bad_input(words, capfd):
    Path("ds.json").write_text('{"comet": {"api_key": "FAKE-config"}, "gradient_clipping": "FAKE-config"}')
    assert main(words.split()) == 2
    said = everything(capfd)
    assert "FAKE" not in said and "****" in said


def test_an_audit_record(capfd):
    Path("test_hub.py").write_text(
        "import os, pytest\n"
        "@pytest.mark.parametrize('login', [os.environ['SERVICE_TOKEN']])\n"
        "def test_upload(login): pytest.skip(f'{login} has expired')\n"
    )
    subprocess.run([sys.executable, "-m", "pytest", "-q", "--audit-record=out/a.audit"], capture_output=True)
    said = everything(capfd)
    assert "FAKE" not in said and "test_upload[****]" in said and "**** has expired" in said
