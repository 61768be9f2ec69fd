"""The models that a search makes up, as plain data. Imports no torch."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass

from shardgate_compat.protocol import BadInput

PREFIX = "shape:"
#: The least and the most of each size.
LIMITS = {"width": (2, 128), "depth": (0, 16), "vocabulary": (3, 1024)}
FLAGS = ("bias", "tied", "frozen", "unused", "idle", "logits")


@dataclass(frozen=True)
class Shape:
    """An embedding, `depth` residual layers and a head, which predict a label for each token."""

    width: int = 2
    depth: int = 0
    vocabulary: int = 3
    bias: bool = False
    #: The head shares the embedding's weight.
    tied: bool = False
    #: It has a layer that is frozen, one that never runs, or one that runs on every other step.
    frozen: bool = False
    unused: bool = False
    idle: bool = False
    #: It returns the logits beside the loss.
    logits: bool = False

    def __post_init__(self) -> None:
        for name, (least, most) in LIMITS.items():
            if not least <= getattr(self, name) <= most:
                raise ValueError(f"{name} is {getattr(self, name)}. It must be from {least} to {most}.")

    @property
    def name(self) -> str:
        """What ``--model`` calls it, such as ``shape:width5-depth2-tied``."""
        words = [key if value is True else f"{key}{value}" for key, value in self.features().items()]
        return PREFIX + ("-".join(words) or f"width{self.width}")

    def features(self) -> dict[str, int]:
        """The fields in which it differs from the plainest shape."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of elements of each parameter that is trained, in the model's order."""
        table, square = self.vocabulary * self.width, self.width**2
        layer = (square, self.width) if self.bias else (square,)
        head = (table,) * (not self.tied) + (self.vocabulary,) * self.bias
        return (table, *layer * self.depth, *(square,) * (self.idle + self.unused), *head)


def parse_shape(name: str) -> Shape:
    """The reverse of `Shape.name`."""
    fields: dict[str, int] = {}
    for word in name.removeprefix(PREFIX).split("-"):
        if word in FLAGS:
            fields[word] = True
        elif size := re.fullmatch(f"({'|'.join(LIMITS)})([0-9]{{1,9}})", word):
            fields[size[1]] = int(size[2])
        else:
            words = ", ".join([*(f"{key}N" for key in LIMITS), *FLAGS])
            raise BadInput(f"--model {name}: {word!r} is not known. Join any of these with '-': {words}.")
    try:
        return Shape(**fields)  # type: ignore[arg-type]
    except ValueError as error:
        raise BadInput(f"--model {name}: {error}") from None
