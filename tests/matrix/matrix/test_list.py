"""From ranges to cells, against an index on loopback."""

import itertools
import json
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardgate_matrix.cli import main
from shardgate_matrix.matrix.combinations import completions, cover_pairs
from tests.matrix.cells.helpers import index
from tests.matrix.matrix.helpers import declare, matrix
from tests.matrix.support import seeded

pytestmark = pytest.mark.usefixtures("empty_folder")

RELEASES = {
    "torch": {
        "2.2.0": {},
        "2.4.0": {},
        "2.5.0": {"tag": "cp311-cp311-win_amd64"},
        "2.6.0": {"day": "2025-03-01"},
    },
    "lib": {
        "1.0.0": {"yanked": "broken"},
        "1.0.1": {},
        "1.1.0": {},
        "1.1.1": {},
        "1.2.0": {"day": "2025-02-01"},
        "2.0.0": {"requires-python": ">=3.12", "day": "2025-03-01"},
        "2.1.0rc1": {"day": "2025-04-01"},
    },
}


def publish(name, releases):
    files = [
        {
            "filename": f"{name}-{version}-{facts.get('tag', 'py3-none-any')}.whl",
            "upload-time": f"{facts.get('day', '2025-01-01')}T10:00:00Z",
            **facts,
        }
        for version, facts in releases.items()
    ]
    Path("index", name).mkdir(parents=True, exist_ok=True)
    Path("index", name, "index.html").write_text(json.dumps({"files": files}))


@pytest.fixture(autouse=True)
def server(empty_folder, tmp_path, monkeypatch):
    for name, releases in RELEASES.items():
        publish(name, releases)
    for name in (
        "PIP_FIND_LINKS",
        "PIP_NO_INDEX",
        "PIP_EXTRA_INDEX_URL",
        "UV_FIND_LINKS",
        "UV_EXTRA_INDEX_URL",
    ):
        monkeypatch.delenv(name, raising=False)
    with index(tmp_path / "index") as server:
        settings = {"PIP_CONFIG_FILE": "/dev/null", "UV_DEFAULT_INDEX": server.url, "no_proxy": "127.0.0.1"}
        for name, value in {**settings, "SHARDGATE_CACHE": str(tmp_path / "cache")}.items():
            monkeypatch.setenv(name, value)
        yield server


def cells(table, *arguments, packages='{torch = "*", lib = "*"}', pythons='"3.11"', status=0):
    declare(f"pythons = {pythons}\npackages = {packages}\n{table}")
    found, data = matrix("list", "--no-resolve", *arguments)
    assert found == status
    return [" ".join(cell["labels"].values()) for cell in data["cells"]] if data else None


def test_both_ends_on_each_python_and_why_releases_are_left_out():
    assert cells("", pythons='["3.11", "3.12"]') == [
        "3.11 2.4.0 1.0.1",
        "3.12 2.4.0 1.0.1",
        "3.11 2.6.0 1.2.0",
        "3.12 2.6.0 2.0.0",
    ]
    left_out = {(each["version"], each["reason"]) for each in matrix("list", "--no-resolve")[1]["left_out"]}
    assert left_out >= {
        ("2.2.0", "shardgate supports torch>=2.3"),
        ("2.5.0", "has no build for Python 3.11 on this platform"),
        ("1.0.0", "yanked: broken"),
        ("2.0.0", "needs Python >=3.12"),
    }


def test_minors_are_the_last_patch_of_each_beside_the_newest_of_the_rest():
    assert cells('select = "minors"') == [
        "3.11 2.4.0 1.2.0",
        "3.11 2.6.0 1.2.0",
        "3.11 2.6.0 1.0.1",
        "3.11 2.6.0 1.1.1",
    ]


def test_what_is_named_always_runs_even_if_yanked():
    Path("checkout").mkdir()
    Path("checkout/setup.py").touch()
    packages = '{lib = [">=1.1", "1.0.0", "pre", "./checkout", "git+https://me:secret@127.0.0.1/lib@main"]}'
    assert cells('select = "highest"', packages=packages) == [
        f"3.11 {pin}"
        for pin in ("1.2.0", "1.0.0", "2.1.0rc1", "./checkout", "git+https://****@127.0.0.1/lib@main")
    ]


def test_explicit_cells_and_the_stack_of_a_day():
    table = 'select = []\ncells = [{lib = "1.1.*"}, {as-of = 2025-02-01}, {python = "3.12", torch = "2.3.0"}]'
    assert cells(table) == ["3.11 2.6.0 1.1.1", "3.11 2.4.0 1.2.0 2025-02-01", "3.12 2.3.0 2.0.0"]


def test_an_excluded_corner_gives_way_to_the_nearest_cell():
    assert cells('select = "lowest"\nexclude = {torch = "<2.6", lib = "<1.1"}') == ["3.11 2.4.0 1.1.0"]


def test_pairwise_never_pairs_a_release_with_a_python_that_it_refuses():
    found = [cell.split() for cell in cells('select = ["pairwise", "minors"]', pythons='["3.11", "3.12"]')]
    assert {(torch, lib) for _, torch, lib in found} == set(
        itertools.product(["2.4.0", "2.6.0"], ["1.0.1", "1.1.1", "1.2.0", "2.0.0"])
    )
    assert {python for python, _, lib in found if lib == "2.0.0"} == {"3.12"} and len(found) == 8


@seeded
@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.data())
def test_a_cover_holds_every_pair_that_an_allowed_point_holds(sizes, data):
    axes = {f"axis{n}": list("abcd"[:size]) for n, size in enumerate(sizes)}
    items = [(axis, value) for axis, values in axes.items() for value in values]
    banned = data.draw(st.lists(st.sets(st.sampled_from(items), min_size=2, max_size=3), max_size=4))

    def allowed(point):
        return not any(rule <= point.items() for rule in banned)

    def pairs(points):
        return {pair for point in points for pair in itertools.combinations(sorted(point.items()), 2)}

    everything = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    cover = list(cover_pairs(axes, [], allowed))
    assert list(completions(axes, {}, allowed)) == list(filter(allowed, everything))
    assert all(map(allowed, cover)) and pairs(cover) == pairs(filter(allowed, everything))


def test_shards_share_out_every_cell_once():
    table = 'select = ["product", "minors"]'
    shards = [cells(table, "--shard", f"{n}/4") for n in (1, 2, 3, 4)]
    assert sorted(cell for shard in shards for cell in shard) == sorted(cells(table))
    for bad in ("0/4", "5/4", "two", "7/9"):
        assert cells(table, "--shard", bad, status=2) is None


def test_a_github_job_finds_its_cell_after_a_new_release(capsys):
    cells('select = "highest"\nprofiles = ["cpu", "2xA100"]')
    capsys.readouterr()
    assert main(["matrix", "list", "--github"]) == 0
    jobs = json.loads(capsys.readouterr().out)["include"]
    assert [(job["python"], job["profile"]) for job in jobs] == [("3.11", "cpu"), ("3.11", "2xA100")]
    publish("lib", {**RELEASES["lib"], "3.0.0": {"day": "2999-01-01"}})
    for file in Path("cache").glob("*/index/*"):
        file.unlink()
    assert matrix("show", "--cell", jobs[0]["cell"])[0] == 2
    status, data = matrix("show", *shlex.split(jobs[0]["arguments"]))
    assert status == 3 and [cell["cell"] for cell in data["cells"]] == [jobs[0]["cell"]]


@pytest.mark.parametrize("packages", ['{lib = ">=9"}', '{nothing = "*"}', '{nothing = "pre"}'])
def test_a_range_with_no_release_is_no_success(packages):
    assert cells("", packages=packages, status=3) == []
    assert matrix("run")[0] == 3


def test_with_the_index_down_the_last_list_is_used_and_nothing_passes(server, monkeypatch, capsys):
    before = cells("")
    server.login = "closed:now"
    assert cells("") == before
    monkeypatch.setattr("shardgate_matrix.index.catalogue._FRESH_SECONDS", 0)
    assert cells("", status=3) == before
    assert "Any release since" in " ".join(capsys.readouterr().out.split())
    assert main(["matrix", "list", "--github"]) == 3 and capsys.readouterr().out == ""
