"""Where packages come from: pip's settings, put so that uv follows them, and builds of torch for a CPU.

The repository's ``run`` script loads this file before anything is installed: standard library only.
"""

from __future__ import annotations

import configparser
import dataclasses
import os
import re
import shutil
import sys
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_PYPI = ("https://pypi.org/simple", "https://pypi.python.org/simple")
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
_CPU_INDEX_SECONDS = 3
#: These are compiled against torch, so they must come from where it does.
TORCH_FAMILY = ("torch", "torchaudio", "torchvision")
#: uv's variables that bear on what it picks, besides those that `Sources` holds.
_UV_CHOICES = (
    "UV_EXCLUDE_NEWER",
    "UV_INDEX",
    "UV_OVERRIDE",
    "UV_PRERELEASE",
    "UV_CONFIG_FILE",
    "UV_TORCH_BACKEND",
)


class SettingsError(Exception):
    """A pip configuration file cannot be read."""


@dataclass(frozen=True, repr=False)  # The URLs may hold credentials.
class Sources:
    index: str
    extra_indexes: tuple[str, ...]
    find_links: tuple[str, ...]
    no_index: bool
    #: Certificates, proxy and time limit, under the names that uv reads.
    transport: dict[str, str]

    @property
    def arguments(self) -> list[str]:
        return ["--no-index"] if self.no_index else []

    @property
    def variables(self) -> dict[str, str]:
        """For uv. URLs stay off the command line, which other users of the machine can read."""
        variables = {**self.transport, "UV_FIND_LINKS": ",".join(self.find_links)}
        if _trusts_system(variables):
            variables["UV_SYSTEM_CERTS"] = "1"
        if not self.no_index:
            variables["UV_DEFAULT_INDEX"] = self.index
            variables["UV_EXTRA_INDEX_URL"] = " ".join(self.extra_indexes)
            if self.extra_indexes:
                # pip takes the best version of all indexes; uv would stop at the first with the name.
                variables["UV_INDEX_STRATEGY"] = os.environ.get("UV_INDEX_STRATEGY", "unsafe-best-match")
        return {name: value for name, value in variables.items() if value}

    @property
    def indexes(self) -> list[str]:
        """The URL of every index that uv will ask, with its login."""
        if self.no_index:
            return []
        more = os.environ.get("UV_INDEX", "").split()
        return [_address(entry) for entry in (*more, self.index or _PYPI[0], *self.extra_indexes)]

    def with_links(self, links: Sequence[str]) -> Sources:
        return dataclasses.replace(self, find_links=(*self.find_links, *links))


def read_sources() -> Sources:
    """pip's settings. Where one of uv's own variables says otherwise, that wins."""
    pip, variables = _pip_settings(), os.environ
    transport = {
        "SSL_CERT_FILE": absolute(pip.get("cert") or _bundle()),
        "SSL_CLIENT_CERT": absolute(pip.get("client-cert", "")),
        "HTTP_PROXY": pip.get("proxy", ""),
        "HTTPS_PROXY": pip.get("proxy", ""),
        "UV_INSECURE_HOST": variables.get("UV_INSECURE_HOST")
        or " ".join(pip.get("trusted-host", "").split()),
        "UV_HTTP_TIMEOUT": variables.get("UV_HTTP_TIMEOUT")
        or pip.get("timeout", "").partition(".")[0].lstrip("0"),
    }
    index = variables.get("UV_DEFAULT_INDEX") or variables.get("UV_INDEX_URL") or pip.get("index-url", "")
    extra = f"{variables.get('UV_EXTRA_INDEX_URL', '')} {pip.get('extra-index-url', '')}".split()
    links = [*variables.get("UV_FIND_LINKS", "").split(","), *pip.get("find-links", "").split()]
    return Sources(
        index=_url(index),
        extra_indexes=_existing(extra),
        find_links=_existing(links),
        no_index=pip.get("no-index", "").lower() in ("1", "on", "t", "true", "y", "yes"),
        transport={name: value for name, value in transport.items() if value},
    )


def _bundle() -> str:
    """The certificates that pip takes from variables which uv does not read, unless uv's own is set."""
    named = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE", "")
    return named if not os.environ.get("SSL_CERT_FILE") and Path(named).is_file() else ""


def _trusts_system(variables: dict[str, str]) -> bool:
    """pip trusts the system's certificates, and uv only if told to. A slim image may have none."""
    import ssl

    chosen = {"SSL_CERT_FILE", "SSL_CERT_DIR", "UV_NATIVE_TLS", "UV_SYSTEM_CERTS"} & {*variables, *os.environ}
    return not chosen and (sys.platform == "darwin" or bool(ssl.get_default_verify_paths().cafile))


def _pip_settings() -> dict[str, str]:
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for file in _pip_files():
        parser = configparser.RawConfigParser()
        try:
            parser.read(file, encoding="utf-8-sig")
        except (configparser.Error, UnicodeDecodeError) as error:
            # configparser's message quotes the line, which may hold a password.
            raise SettingsError(
                f"{file} is not a valid pip configuration ({type(error).__name__})."
            ) from None
        for name in sections.keys() & parser.sections():
            sections[name].update((_option(key), value) for key, value in parser.items(name))
    variables = {_option(key[4:]): value for key, value in os.environ.items() if key.startswith("PIP_")}
    layers = (sections["global"], sections["install"], variables)
    return {key: value for layer in layers for key, value in layer.items() if value}


def _option(written: str) -> str:
    name = written.lower().replace("_", "-").removeprefix("--")
    return {"default-timeout": "timeout", "pypi-url": "index-url"}.get(name, name)


def _pip_files() -> list[Path]:
    """The files that pip reads, the weakest first."""
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    home = Path.home()
    system = [Path(p, "pip") for p in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)]
    system.append(Path("/etc"))
    user = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "pip")
    if sys.platform == "darwin":
        system = [Path("/Library/Application Support/pip")]
        if (native := home / "Library/Application Support/pip").is_dir():
            user = native
    users = [] if named and Path(named).exists() else [home / ".pip", user]
    files = [folder / "pip.conf" for folder in (*system, *users, Path(sys.prefix))]
    return [*files, Path(named)] if named else files


def absolute(path: str) -> str:
    return path and str(Path(path).expanduser().absolute())


def _url(place: str) -> str:
    return place if not place or re.match(r"file:|.*://", place) else Path(absolute(place)).as_uri()


def _address(entry: str) -> str:
    """uv takes an index as NAME=URL too, and then finds its login in variables named after it."""
    named = re.fullmatch(r"([\w.-]+)=(.+)", entry)
    if not named:
        return _url(entry)
    prefix = "UV_INDEX_" + re.sub(r"\W", "_", named[1]).upper()
    login = [os.environ.get(f"{prefix}_{part}", "") for part in ("USERNAME", "PASSWORD")]
    quoted = ":".join(urllib.parse.quote(part, safe="") for part in login)
    url = _url(named[2])
    return re.sub(r"^(https?://)([^/]*@)?", rf"\g<1>{quoted}@", url) if any(login) else url


def local_path(url: str) -> Path | None:
    parts = urllib.parse.urlsplit(url)
    return Path(urllib.parse.unquote(parts.path)) if parts.scheme == "file" else None


def _existing(places: list[str]) -> tuple[str, ...]:
    """As URLs, less the folders that are not there: pip passes over those, and uv would stop."""
    urls = dict.fromkeys(_url(place) for place in places if place)
    return tuple(url for url in urls if (path := local_path(url)) is None or path.exists())


def redact(text: str) -> str:
    """`text` without the user, password and query of any URL in it."""
    text = re.sub(r"(?<=://)[^/\s]*@", "****@", text)
    return re.sub(r"(://[^\s?]*\?)[^\s`'\")]+", r"\1****", text)


def has_gpu() -> bool:
    devices = ("/dev/nvidiactl", "/dev/kfd")
    return shutil.which("nvidia-smi") is not None or any(Path(device).exists() for device in devices)


def files_on_disk(sources: Sources, name: str) -> list[Path]:
    """The wheels and source archives of a package in the find-links folders."""
    pattern = re.compile("[-_.]+".join(map(re.escape, name.split("-"))) + r"-\d", re.IGNORECASE)
    folders = [path for url in sources.find_links if (path := local_path(url))]
    return sorted(
        file for folder in folders for file in folder.glob("*") if pattern.match(file.name) and file.is_file()
    )


def fingerprint(sources: Sources, names: Sequence[str]) -> list[str]:
    """What changes if asking for the same versions of these packages could give other files."""
    settings = [sources.index, *sources.extra_indexes, *sources.find_links]
    settings += [os.environ.get(name, "") for name in _UV_CHOICES]
    # Unlike a release on an index, a wheel in a folder can be built again under the same version.
    files = sorted(file for name in names for file in files_on_disk(sources, name))
    # Redacted, so that a token that is renewed every hour does not empty the cache.
    return [*map(redact, settings), *(f"{file.name} {file.stat().st_mtime_ns}" for file in files)]


def cpu_torches_on_disk(sources: Sources, python: str) -> list[str]:
    """The versions of the CPU builds of torch for Python X.Y in the find-links folders."""
    tag = "cp" + "".join(python.split(".")[:2])
    wheels = [
        file.name.split("-") for file in files_on_disk(sources, "torch") if file.match("*+cpu*-*-*-*.whl")
    ]
    return [parts[1] for parts in wheels if parts[-3] in (tag, "py3")]


def cpu_torch_pages(sources: Sources, names: Sequence[str] = ("torch",)) -> list[str]:
    """The pages of PyTorch's CPU index for `names`, if we may use them and they answer at once.

    Pages serve as find-links, so the index supplies nothing else, and PyPI still has what it lacks.
    """
    index = os.environ.get("SHARDGATE_TORCH_INDEX")
    if index is None:
        # Whoever names an index may have done so to keep packages from coming from anywhere else.
        chosen = sources.index.rstrip("/") not in ("", *_PYPI) or os.environ.get("UV_OFFLINE")
        index = "" if chosen or sys.platform != "linux" else CPU_INDEX
    if not index or sources.no_index:
        return []
    pages = [f"{index.rstrip('/')}/{name}/" for name in names]
    return pages if _answers(pages[0], sources.transport) else []


def _answers(url: str, transport: dict[str, str]) -> bool:
    # Imported here because they take as long as finding a cached cell.
    import http.client
    import ssl
    import urllib.request

    try:
        context = ssl.create_default_context(cafile=transport.get("SSL_CERT_FILE"))
        proxy = transport.get("HTTP_PROXY")
        proxies = urllib.request.ProxyHandler({"http": proxy, "https": proxy} if proxy else None)
        opener = urllib.request.build_opener(urllib.request.HTTPSHandler(context=context), proxies)
        anonymous = re.sub(r"(?<=://)[^/]*@", "", url)
        opener.open(anonymous, timeout=_CPU_INDEX_SECONDS).close()
    except (OSError, ValueError, http.client.HTTPException) as error:
        # uv logs in to a mirror that wants it.
        return getattr(error, "code", None) == 401
    return True
