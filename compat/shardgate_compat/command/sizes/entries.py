"""Caps a job's sizes where they enter: in its source, its config files, its arguments and its variables."""

from __future__ import annotations

import ast
import builtins
import hashlib
import inspect
import json
import marshal
import math
import os
import pkgutil
import re
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from shardgate_compat.command.events import Sized
from shardgate_compat.command.process import Process
from shardgate_compat.command.sizes import roles
from shardgate_compat.command.sizes.source import CAPS, rewritten
from shardgate_compat.command.traced import Setting
from shardgate_compat.observe.places import caller, is_users
from shardgate_compat.patches import around

#: A count that the script works out may have been worked out elsewhere too, so it stays unless it is larger.
_LARGEST_QUOTIENT = 32
#: A mapping with more keys is data, such as a vocabulary that has the word "depth".
_MOST_KEYS = 300
_SETTING = re.compile(r"(.+=)?(\d[\d_]*)")


class Caps:
    """Rewritten code calls the public methods."""

    def __init__(self, process: Process) -> None:
        self._process, self._spec = process, process.spec
        self._heads = 0
        #: The steps that had been taken when each loop began.
        self._began: dict[str, int] = {}
        #: The harness sets these.
        self.steps = 0
        self.leaves_loop: Callable[[], bool] = lambda: False
        self._real: dict[str, dict[float, None]] = {}
        self._factors: dict[str, float] = {}

    def named(self, value: Any, name: str) -> Any:
        size = roles.size_of(name)
        if size is roles.HEADS:
            self._heads = value
        elif size is roles.SHARED_HEADS and value == self._heads:  # They are not shared after all.
            size = roles.HEADS
        return self._cap(value, name.rpartition(".")[2].lstrip("-+"), size) if size else value

    def quotient(self, value: Any, name: str) -> Any:
        return self.named(value, name) if type(value) is int and value > _LARGEST_QUOTIENT else value

    def last_step(self, value: Any) -> Any:
        return self._cap(value, "last step", roles.LAST_STEP)

    def argument(self, value: int, callee: Any, index: int) -> Any:
        try:
            name = list(inspect.signature(callee).parameters)[index]
        except (TypeError, ValueError, IndexError):
            return value
        return self.named(value, f"{getattr(callee, '__name__', '')}.{name}")

    def begin(self, loop: str) -> None:
        self._began[loop] = self.steps

    def is_over(self, loop: str) -> bool:
        """A loop over a job's several optimizers sees one step, and the one that trains sees more."""
        return self.steps >= self._began[loop] + 2 and self.leaves_loop()

    def code(self, source: Any, file: str = "<string>") -> Any:
        if not isinstance(source, (str, bytes)):
            return source
        # Later runs and other ranks need the same, and a large project takes seconds to rewrite.
        key = hashlib.sha256(repr((file, source)).encode()).hexdigest()
        kept = self._spec.scratch / f"code-{key}"
        if not kept.exists():
            code = compile(rewritten(ast.parse(source, file), file), file, "exec", dont_inherit=True)
            draft = kept.with_suffix(f".{os.getpid()}")
            draft.write_bytes(marshal.dumps(code))
            draft.replace(kept)
        return marshal.loads(kept.read_bytes())

    def _cap(self, value: Any, name: str, size: roles.Size) -> Any:
        fit = self._spec.fit
        if (
            size.role not in fit.caps - fit.without
            or type(value) not in (int, float)
            or not 0 < value < size.below
        ):
            return value
        most = size.most
        if size is roles.RANK_COUNT:
            most = int(os.environ["WORLD_SIZE"]) if value == self._spec.program.ranks > 1 else value
        elif size.role == roles.ACCUMULATION:  # It may be shared out among the ranks.
            most = max(most, 2 * self._spec.widest)
        elif (
            size.role == roles.LENGTH and value > roles.SHORT_LENGTH and self._process.may_change(roles.SHORT)
        ):
            most = roles.SHORT_LENGTH
        elif size.role == roles.BATCH and roles.SMALL_BATCH in fit.without:
            most *= roles.LARGER_BATCH
        elif size is roles.HEADS and value == most - 1:  # The width must stay a multiple.
            most //= 2
        capped = type(value)(most) if value > most and self._process.may_change(size.role) else value
        if size.role not in (*roles.LATE, roles.EVALUATION):
            self._real.setdefault(name, {})[value] = None
        self._factors[size.role] = max(self._factors.get(size.role, 1), value / capped)
        self._process.tell(Sized(name, size.role, value, capped))
        return capped

    @property
    def batch_factor(self) -> float:
        """At most how many times more steps an epoch has than the real job's."""
        return math.prod(
            self._factors.get(role, 1) for role in (roles.BATCH, roles.ACCUMULATION, roles.LENGTH)
        )

    def note_settings(self) -> None:
        """Two sides of a comparison may be capped to the same job, so it also takes the real numbers."""
        for name, values in self._real.items():
            given = tuple(values) if len(values) > 1 else next(iter(values))
            self._process.tell(Setting(f"The script's {name}", given, is_hidden=True))

    def arguments(self, words: Sequence[str]) -> list[str]:
        """For ``--depth 12``, ``--depth=12`` and ``model.depth=12``."""
        capped = list(words)
        for index, word in enumerate(words):
            setting, before = _SETTING.fullmatch(word), words[index - 1]
            if setting and (setting[1] or before.startswith("-")):
                name, value = (setting[1] or before).rstrip("="), int(setting[2].replace("_", ""))
                if (smaller := self.named(value, name)) != value:
                    capped[index] = f"{setting[1] or ''}{smaller}"
        return capped

    def config(self, value: Any, name: str = "") -> Any:
        if isinstance(value, dict) and len(value) <= _MOST_KEYS:
            for key, item in value.items():
                value[key] = self.config(item, f"{name.rpartition('.')[2]}.{key}")
        elif isinstance(value, list) and roles.size_of(name):
            value[:] = [self.config(item, name) for item in value]
        return self.named(value, name) if type(value) is int else value


def cap_sizes(process: Process, caps: Caps) -> None:
    vars(builtins)[CAPS] = caps

    def is_own(file: str) -> bool:
        return is_users(file) or any(f"-packages/{package}/" in file for package in process.spec.packages)

    @around(SourceFileLoader, "get_code")
    def import_code(original: Callable[..., CodeType], loader: SourceFileLoader, name: str) -> Any:
        if not is_own(loader.path):
            return original(loader, name)
        return caps.code(Path(loader.path).read_bytes(), loader.path)

    @around(pkgutil, "read_code")
    def script_code(original: Callable[..., CodeType | None], stream: Any) -> Any:
        """runpy asks here first, in case the script is compiled."""
        return original(stream) or caps.code(Path(stream.name).read_bytes(), stream.name)

    def read_config(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        content = original(*args, **kwargs)
        return caps.config(content) if is_own(caller()) else content

    around(json, "load")(read_config)
    for module in ("tomllib", "tomli", "toml"):
        process.patch(f"{module}:load")(read_config)
    # Hydra, OmegaConf and jsonargparse read through this too.
    process.patch("yaml.constructor:BaseConstructor.construct_document")(
        lambda original, *args: caps.config(original(*args))
    )
    variables = [f"{name}={value}" for name, value in process.spec.program.variables.items()]
    for setting in set(caps.arguments(variables)) - set(variables):
        name, _, value = setting.partition("=")
        os.environ[name] = value
