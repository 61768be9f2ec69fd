"""upgrade and bisect from the shell, over the releases of a small library that a model uses."""

import json
import os
from pathlib import Path

import pytest

from shardgate_matrix.cli import main
from tests.matrix.cells.helpers import index, wheel

pytestmark = pytest.mark.usefixtures("empty_folder", "shop")

MODEL = """
import torch, lossy

class Model(torch.nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        factor = lossy.FACTOR if torch.distributed.is_initialized() else 1
        return y.detach() + factor * (y - y.detach())

def make():
    return Model(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3))
"""
CHECK = ["--via", "ddp", "--model", "mine:make", "--world", "1", "--only", "gradients,loss", "--json", "o"]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    root = tmp_path_factory.mktemp("shop")
    wheels = root / "wheels"
    for version in ("1.0", "2.0"):
        wheel(wheels, "helper", version)
    wheel(wheels, "setuptools", "1.0")
    wheel(wheels, "lossy", "1.0", "helper<2", code="FACTOR = 1")
    wheel(wheels, "lossy", "1.1", "absent", code="FACTOR = 1")
    wheel(wheels, "lossy", "2.0rc1", code="FACTOR = 2")
    wheel(wheels, "lossy", "2.0", "helper", code="FACTOR = 2")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
            patch.delenv(name)
        patch.setenv("PIP_CONFIG_FILE", os.devnull)
        patch.setenv("PIP_NO_INDEX", "1")
        patch.setenv("PIP_FIND_LINKS", wheels.as_uri())
        patch.setenv("SHARDGATE_CACHE", str(root / "cache"))
        patch.setenv("UV_CACHE_DIR", str(root / "uv"))
        yield


def run(*arguments):
    Path("mine.py").write_text(MODEL)
    status = main([*arguments, *CHECK])
    return status, json.loads(Path("o").read_text())


def test_bisect_steps_over_what_cannot_be_built_and_says_what_moved(capsys):
    status, data = run("bisect", "lossy", "--good", "1.0", "--bad", "2.0", "--markdown", "o.md")
    assert "The first bad release of lossy is 2.0" in Path("o.md").read_text()
    out, err = capsys.readouterr()
    assert (status, data["last_good"], data["first_bad"]) == (1, "1.0", "2.0"), out
    assert (data["stepped_over"], data["moved"]) == (["1.1"], {"helper": ["1.0", "2.0"]})
    assert [release["verdict"] for release in data["releases"]] == ["good", "unknown", "bad"]
    assert data["followed"]["scale"] == pytest.approx(2, rel=1e-4)
    assert "may have come in 1.1" in out and out.endswith("is 2.0, after 1.0.\n")
    assert [line.split(":")[0] for line in err.splitlines() if line.endswith("loss")] == ["lossy 2.0"]


def test_a_scan_finds_the_change_whichever_end_is_called_good():
    status, data = run("bisect", "lossy", "--good", "2.0", "--bad", "1.0", "--all")
    (boundary,) = data["boundaries"]
    assert (status, boundary["before"], boundary["after"], boundary["stepped_over"]) == (
        1,
        "1.0",
        "2.0",
        ["1.1"],
    )
    assert {result["cause"] for result in boundary["new"]} == {"scale"} and data["first_bad"] is None


def test_a_candidate_takes_the_place_of_todays_requirement():
    status, data = run("upgrade", "lossy==2.0", "--with", "Lossy==1.0")
    assert (status, data["status"], data["today"]["status"]) == (1, "fault", "pass")
    assert {(r["check"], r["change"]) for r in data["results"]} == {
        ("gradients", "new"),
        ("loss", "unchanged"),
    }
    assert data["moved"]["lossy"] == ["1.0", "2.0"]


def test_versions_that_cannot_be_built_give_no_verdict():
    status, data = run("bisect", "lossy", "--good", "1.0", "--bad", "1.1")
    assert (status, data["first_bad"]) == (3, None) and "absent" in data["reason"]
    status, data = run("upgrade", "lossy==1.1", "--with", "lossy==9")
    assert (status, {result["status"] for result in data["results"]}) == (3, {"unchecked"})


def test_an_index_that_refuses_gives_no_verdict(monkeypatch, tmp_path):
    monkeypatch.delenv("PIP_NO_INDEX")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with index(tmp_path, login="some:one") as server:
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        status, data = run("bisect", "lossy", "--good", "1.0", "--bad", "2.0", "--all")
    assert status == 3 and "HTTP 401" in data["reason"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bisect lossy --good 1.0 --bad 1.5", "no release 1.5. Nearest: 1.1 and 2.0rc1."),
        ("bisect lossy --good 1.0 --bad 1.0.0", "are both 1.0"),
        ("bisect lossy --good old --bad 2.0", "--good: 'old' is not a version"),
        ("bisect lossy==1 --good 1.0 --bad 2.0", "not the name of a package"),
        ("bisect lousy --good 1.0 --bad 2.0", "no index has a package called lousy"),
        ("bisect lossy --good 1.0 --bad 2.0 --with LOSSY<2", "--with names lossy"),
        ("bisect lossy absent.json --good 1.0 --bad 2.0", "absent.json: cannot be read"),
        ("upgrade lossy=2", "REQUIREMENT 'lossy=2': this is not a requirement"),
        ("upgrade lossy ds.json", "goes after --config"),
        ("upgrade lossy --config absent.json", "absent.json: cannot be read"),
    ],
)
def test_bad_input_exits_2_before_anything_is_built(arguments, message, capsys):
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert message in err and not out and "Building" not in err


def test_bisect_finds_the_release_that_changed_what_a_command_computes():
    Path("job.py").write_text(
        "import lossy, torch\n"
        "model = torch.nn.Linear(3, 2)\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "(model(torch.randn(4, 3)) - lossy.FACTOR).square().mean().backward()\n"
        "optimizer.step()\n"
    )
    assert main(["bisect", "lossy", "--good", "1.0", "--bad", "2.0", "--json", "o", "job.py"]) == 1
    data = json.loads(Path("o").read_text())
    assert (data["first_bad"], data["followed"]["check"], data["followed"]["cause"]) == (
        "2.0",
        "drift",
        "loss",
    )
