"""Builds a cell's environment in a folder that nobody uses yet."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from shardgate_matrix.cells.cache import Cache, digest, installed_in, site_packages
from shardgate_matrix.cells.cell import CellUnavailable
from shardgate_matrix.cells.environments import Installed
from shardgate_matrix.cells.installer import Installer
from shardgate_matrix.cells.resolving import BASICS, Order, install, lendable
from shardgate_matrix.cells.sharing import add_placeholder, borrow, is_placeholder, record, share_bytecode
from shardgate_matrix.cells.sources import fingerprint

#: These say how and when a package was installed, and nothing of what it is.
_INCIDENTAL = ("/INSTALLER", "/REQUESTED", "/uv_build.json", "/uv_cache.json")


@dataclass(frozen=True)
class Built:
    #: Of its content.
    digest: str
    #: The keys of the named releases in it that later cells may take.
    releases: tuple[str, ...]


def build(order: Order, folder: Path, cache: Cache, installer: Installer) -> Built:
    """Make `folder` the environment that `order` asks for."""
    venv = ["venv", "--relocatable", "--no-project", "--python", str(order.interpreter.python), str(folder)]
    if explanation := installer.run(venv, {"UV_VENV_SEED": "0"}):
        raise CellUnavailable(explanation)
    site = site_packages(folder)
    kept = lendable(order)
    # Behind an index that forbids caching, uv would build DeepSpeed's source again for every cell.
    releases = {name: key for name, key in _release_keys(order).items() if name not in kept}
    reused = {name: found for name, key in releases.items() if (found := cache.find_release(key, name))}
    lent = {**kept, **reused}
    for package in lent.values():
        add_placeholder(package, site)
    install(order, lent, folder, installer)

    packages = installed_in(folder)
    _verify(order, packages)
    content = []
    for name, package in sorted(packages.items()):
        lender = None
        if is_placeholder(package):
            borrow(lent[name], folder, site)
            lender = kept.get(name)
        share_bytecode(package, cache.bytecode, lender)
        files = sorted(row for row in record(package) if not row[0].endswith(_INCIDENTAL))
        # The lender's bytecode fits only the very files that it has now, not the same ones installed again.
        origin = lender and [str(lender.metadata), (lender.metadata / "METADATA").stat().st_mtime_ns]
        content.append([name, origin, files])
    return Built(digest([order.interpreter.base, order.interpreter.abi, content]), tuple(releases.values()))


def _release_keys(order: Order) -> dict[str, str]:
    return {
        name: digest([want.line, order.interpreter.abi, fingerprint(order.sources, [name])])
        for name, want in order.named.items()
        if want.kind == "exact"
    }


def _verify(order: Order, packages: dict[str, Installed]) -> None:
    """uv's own settings, such as an override, can make it succeed with something else than was asked for."""
    for name in (*order.named, *order.needs, *BASICS):
        if name not in packages:
            raise CellUnavailable(f"uv did not install {name}. Look for an exclusion in its settings.")
    for want in order.wants:
        if want.name and not want.allows(got := packages[want.name].version):
            raise CellUnavailable(f"uv installed {want.name} {got}. Look for an override in its settings.")
