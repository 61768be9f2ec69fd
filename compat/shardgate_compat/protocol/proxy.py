"""The files through which shardgate's download proxy and a command's processes know of each other."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

#: Names the folder. Without it there is no proxy, and a command downloads nothing.
PROXY_VARIABLE = "SHARDGATE_PROXY"


@dataclass(frozen=True)
class ProxyFolder:
    path: Path

    @classmethod
    def find(cls) -> ProxyFolder | None:
        return cls(Path(os.environ[PROXY_VARIABLE])) if PROXY_VARIABLE in os.environ else None

    @property
    def port_file(self) -> Path:
        return self.path / "port"

    @property
    def port(self) -> int:
        return int(self.port_file.read_text())

    @property
    def authority(self) -> Path:
        """The certificate that signs what the proxy shows in place of a server's."""
        return self.path / "authority.pem"

    @property
    def dropped(self) -> Path:
        """Exists once the proxy has held something back."""
        return self.path / "dropped"
