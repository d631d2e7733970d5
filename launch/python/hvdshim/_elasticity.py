"""What the user chose for an elastic job, as the launcher's settings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

# The launcher's own default bans a host for good, but a replacement often comes on the same one.
COOLDOWN_SECONDS = (10, 600)


def _is_time(value: object) -> bool:
    return isinstance(value, (int, float)) and 0 <= value < float("inf")


@dataclass(frozen=True)
class Elasticity:
    first: int  # ranks: to start with, to go on with, and to use
    least: int
    most: int | None
    reset_limit: int | None
    cooldown_range: Sequence[float] | None
    timeout: float | None

    def __post_init__(self) -> None:
        limit, pair = self.reset_limit, self.cooldown_range
        if limit is not None and not (isinstance(limit, int) and limit >= 0):
            raise ValueError(f"reset_limit must be a whole number from 0, not {limit!r}")
        if self.timeout is not None and not _is_time(self.timeout):
            raise ValueError(f"elastic_timeout must be seconds from 0, not {self.timeout!r}")
        is_pair = isinstance(pair, Sequence) and len(pair) == 2 and all(map(_is_time, pair))
        if pair is not None and not (is_pair and 0 < pair[0] <= pair[1]):
            raise ValueError(f"cooldown_range must be rising seconds above 0, such as (10, 60), not {pair!r}")

    def settings(self) -> dict[str, object]:
        shortest, longest = self.cooldown_range or COOLDOWN_SECONDS
        chosen = {
            "launch.np": self.first,
            "elastic.min_np": self.least,
            "elastic.max_np": self.most or 0,
            "elastic.reset_limit": self.reset_limit,
            "elastic.cooldown": f"{shortest:f}s",
            "elastic.cooldown_max": f"{longest:f}s",
            "elastic.host_wait": None if self.timeout is None else f"{self.timeout:f}s",
        }
        return {key: value for key, value in chosen.items() if value is not None}
