"""The `timeout` option that the stores share."""

from dataclasses import dataclass
from typing import override

from sennit.runtime.lowlevel import Store


@dataclass(frozen=True, kw_only=True)
class StoreWithTimeout(Store):
    """A store whose operations raise `StoreError` after `timeout` seconds."""

    timeout: float = 30.0

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.timeout > 0:
            raise ValueError(f"`timeout` must be greater than 0, got {self.timeout!r}.")
