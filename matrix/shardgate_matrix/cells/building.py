"""Builds a cell's environment in a folder that nobody uses yet."""

from __future__ import annotations

from pathlib import Path

from shardgate_matrix.cells.cache import Cache, digest, installed_in, site_packages
from shardgate_matrix.cells.cell import CellUnavailable
from shardgate_matrix.cells.environments import Installed
from shardgate_matrix.cells.installer import Installer
from shardgate_matrix.cells.resolving import BASICS, Order, install, lendable
from shardgate_matrix.cells.sharing import add_placeholder, borrow, is_placeholder, record, share_bytecode

#: These say how and when a package was installed, and nothing of what it is.
_INCIDENTAL = ("/INSTALLER", "/REQUESTED", "/uv_build.json", "/uv_cache.json")


def build(order: Order, folder: Path, cache: Cache, installer: Installer) -> str:
    """Make `folder` the environment that `order` asks for. Returns a digest of its content."""
    venv = ["venv", "--relocatable", "--no-project", "--python", str(order.interpreter.python), str(folder)]
    if explanation := installer.run(venv, {"UV_VENV_SEED": "0"}):
        raise CellUnavailable(explanation)
    site = site_packages(folder)
    lent = lendable(order)
    for package in lent.values():
        add_placeholder(package, site)
    install(order, lent, folder, installer)

    packages = installed_in(folder)
    _verify(order, packages)
    content = []
    for name, package in sorted(packages.items()):
        lender = lent[name] if is_placeholder(package) else None
        if lender:
            borrow(lender, folder, site)
        share_bytecode(package, cache.bytecode, lender)
        files = sorted(row for row in record(package) if not row[0].endswith(_INCIDENTAL))
        content.append([name, str(lender.metadata) if lender else "", files])
    return digest([order.interpreter.base, order.interpreter.abi, content])


def _verify(order: Order, packages: dict[str, Installed]) -> None:
    """uv's own settings, such as an override, can make it succeed with something else than was asked for."""
    for name in (*order.named, *order.needs, *BASICS):
        if name not in packages:
            raise CellUnavailable(f"uv did not install {name}. Look for an exclusion in its settings.")
    for want in order.wants:
        if want.name and not want.allows(got := packages[want.name].version):
            raise CellUnavailable(f"uv installed {want.name} {got}. Look for an override in its settings.")
