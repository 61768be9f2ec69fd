"""Cells take packages from where pip would, and torch for a CPU where there is one."""

import ssl
import subprocess
import sys

import pytest

from shardgate_compat.protocol import BadInput
from shardgate_matrix.cells import CellUnavailable, prepare
from shardgate_matrix.cells import versions as resolving
from shardgate_matrix.cells.environments import environment_of
from shardgate_matrix.cells.sources import cpu_torch_pages, read_sources, redact
from tests.matrix.cells.helpers import Shop, index, run_uv, wheel


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """With an index, in place of PyPI, that is empty until a test fills it."""
    shop = Shop(tmp_path, monkeypatch)
    (tmp_path / "index").mkdir()
    with index(tmp_path / "index") as shop.index:
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.setenv("PIP_INDEX_URL", shop.index.url)
        monkeypatch.setattr(resolving, "has_gpu", lambda: False)
        yield shop


def test_an_extra_index_with_few_versions_hides_none_of_the_main_one(shop, monkeypatch, tmp_path):
    wheel(tmp_path / "index/lib", "lib", "1.0")
    for name in ("lib", "private"):
        file = wheel(tmp_path / "extra" / name, name, "2.0")
        (file.parent / "index.html").write_text(f'<a href="{file.name}">{file.name}</a>')
    (tmp_path / "pip.conf").write_text(
        f"[global]\nextra-index-url =\n  {(tmp_path / 'extra').as_uri()}\n"
        f"[install]\nfind_links = {tmp_path / 'absent'} {shop.wheels}\n"
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.delenv("PIP_FIND_LINKS")
    versions = shop.cell("lib==1.0", "private", "trainer==3.0").versions
    assert (versions["lib"], versions["private"], versions["trainer"]) == ("1.0", "2.0", "3.0")


def test_settings_overrule_each_other_as_in_pip(shop, monkeypatch, tmp_path):
    monkeypatch.delenv("PIP_CONFIG_FILE")
    monkeypatch.delenv("PIP_INDEX_URL")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))

    def write(name, section, place):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(
            f"\ufeff[{section}]\r\nindex-url = file:///{place}\r\n", encoding="utf-8"
        )
        return read_sources().index.removeprefix("file:///")

    assert write(".pip/pip.conf", "global", "legacy") == "legacy"
    assert write("config/pip/pip.conf", "global", "user") == "user"
    assert write(".pip/pip.conf", "install", "command") == "command"
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "named"))
    assert write("named", "global", "named") == "named"
    monkeypatch.setenv("PIP_INDEX_URL", "file:///variable")
    assert read_sources().index == "file:///variable"


def test_no_index_asks_no_index(shop, monkeypatch, tmp_path):
    wheel(tmp_path / "index/lib", "lib", "1.0")
    monkeypatch.setenv("PIP_NO_INDEX", "true")
    monkeypatch.setenv("SHARDGATE_TORCH_INDEX", shop.index.url)
    with pytest.raises(CellUnavailable, match="lib"):
        shop.cell("lib==1.0", "torch==2.9.0")
    assert not shop.index.asked.is_set()


def test_credentials_are_used_and_never_shown_or_stored(shop, monkeypatch, tmp_path):
    file = wheel(tmp_path / "index/lib", "lib", "1.0")
    shop.index.login = "me:hunter2"
    url = shop.index.url.replace("://", "://me:hunter2@")
    monkeypatch.setenv("PIP_INDEX_URL", url)
    assert shop.cell("lib==1.0").versions["lib"] == "1.0"
    assert shop.cell(f"lib @ {url}/lib/{file.name}").versions["lib"] == "1.0"
    with pytest.raises(CellUnavailable) as caught:
        shop.cell(f"lib @ {url}/lib-9-py3-none-any.whl?token=hunter2")
    assert "hunter2" not in f"{caught.value} {shop.said} {read_sources()}"
    files = [path for path in shop.cache.rglob("*") if path.is_file() and not path.is_symlink()]
    assert files
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []


def test_a_password_may_hold_an_at_sign():
    assert redact("`https://a@b.c:p@ss@host/x` failed") == "`https://****@host/x` failed"


def test_a_broken_pip_config_is_named_and_not_quoted(shop, monkeypatch, tmp_path):
    (tmp_path / "pip.conf").write_text("index-url = https://me:hunter2@host\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    with pytest.raises(BadInput, match=r"pip\.conf is not a valid") as caught:
        shop.cell("trainer==3.0")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("variable", ["PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_pips_certificate_is_trusted(shop, monkeypatch, tmp_path, variable):
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    new = "openssl req -x509 -newkey rsa:2048 -nodes -days 1"
    for command in (
        f"{new} -subj /CN=authority -keyout ca.key -out ca.pem",
        f"{new} -subj /CN=index -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key"
        " -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1",
    ):
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    wheel(tmp_path / "index/lib", "lib", "1.0")
    with index(tmp_path / "index", tls=tls) as server:
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        with pytest.raises(CellUnavailable, match="certificate"):
            shop.cell("lib==1.0")
        monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
        assert shop.cell("lib==1.0").versions["lib"] == "1.0"


@pytest.mark.parametrize(
    ("gpu", "requirement", "torch"),
    [
        (False, "torch==2.9.0", "2.9.0+cpu"),
        (False, "modern==1.0", "2.9.0+cpu"),
        (False, "torch==2.8.0", "2.8.0"),
        (False, "trainer==3.0", "2.5.0a0+git1"),
        (True, "torch==2.9.0", "2.9.0"),
    ],
)
def test_a_torch_that_must_be_fetched_is_for_the_cpu(shop, monkeypatch, tmp_path, gpu, requirement, torch):
    wheel(tmp_path / "cpu/torch", "torch", "2.9.0+cpu")
    wheel(shop.wheels, "torch", "2.8.0")
    wheel(shop.wheels, "modern", "1.0", "torch>=2.8")
    monkeypatch.setattr(resolving, "has_gpu", lambda: gpu)
    with index(tmp_path / "cpu") as cpu:
        monkeypatch.setenv("SHARDGATE_TORCH_INDEX", cpu.url)
        assert shop.cell(requirement).versions["torch"] == torch
    assert cpu.asked.is_set() == (not gpu and "git" not in torch)


def test_a_cpu_index_that_does_not_answer_is_passed_over(shop, monkeypatch, tmp_path):
    monkeypatch.setattr("shardgate_matrix.cells.sources._CPU_INDEX_SECONDS", 0.2)
    with index(tmp_path) as cpu:
        cpu.open.clear()
        monkeypatch.setenv("SHARDGATE_TORCH_INDEX", cpu.url)
        assert shop.cell("torch==2.9.0").versions["torch"] == "2.9.0"


def test_an_index_of_ones_own_forbids_pytorchs(shop, monkeypatch, tmp_path):
    (tmp_path / "cpu/torch").mkdir(parents=True)
    monkeypatch.delenv("SHARDGATE_TORCH_INDEX")
    with index(tmp_path / "cpu") as cpu:
        monkeypatch.setattr("shardgate_matrix.cells.sources.CPU_INDEX", cpu.url)
        assert cpu_torch_pages(read_sources()) == []
        assert not cpu.asked.is_set()
        monkeypatch.delenv("PIP_INDEX_URL")
        assert cpu_torch_pages(read_sources()) == ([f"{cpu.url}/torch/"] if sys.platform == "linux" else [])


def test_with_no_torch_to_keep_the_cpu_build_on_disk_beats_a_newer_one(shop, monkeypatch):
    wheel(shop.wheels, "torch", "2.7.0+cpu")
    run_uv("pip", "uninstall", "--python", shop.python, "torch")
    monkeypatch.setattr(prepare, "local_environment", lambda: environment_of(shop.python))
    assert shop.cell("trainer==3.0").versions["torch"] == "2.7.0+cpu"
