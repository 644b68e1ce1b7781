"""The options that `Remote` and `RemoteLayer` share, with their defaults."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from keras_extgrad.split import encodings
from keras_extgrad.split.limits import Limits


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """`Remote` describes them."""

    party: str | None = None
    client: str | None = None
    encoding: str | None = None
    gradient_encoding: str | None = "same"
    token: str | None = dataclasses.field(default=None, repr=False)
    tls: bool | str | os.PathLike = False
    insecure: bool = False
    timeout: float = 60.0
    retries: int = 7
    limits: Limits | None = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in arguments.items() if name in names})

    def __post_init__(self) -> None:
        if not self.timeout > 0 or not isinstance(self.retries, int) or self.retries < 0:
            raise ValueError(
                f"`timeout` must be positive and `retries` a whole number from 0, but they are "
                f"{self.timeout!r} and {self.retries!r}."
            )
        for label, name in (("party", self.party), ("client", self.client)):
            if name is not None and not (isinstance(name, str) and name):
                raise ValueError(f"`{label}` is a name, such as 'clinic'; got {name!r}.")
        for encoding in {self.encoding, self.of_gradients} - {None}:
            encodings.get(str(encoding))

    @property
    def of_gradients(self) -> str | None:
        """The gradients' encoding."""
        return self.encoding if self.gradient_encoding == "same" else self.gradient_encoding
