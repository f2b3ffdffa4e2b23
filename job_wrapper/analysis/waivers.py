"""A waiver: a person's word that a test's known failure does not block a release for a while."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Waiver:
    id: str
    test: str
    reason: str
    who: str
    made_at: str
    until: str  # RFC 3339 in UTC, like `made_at`
    branch: str | None = None  # None for every branch
    # The waivers that this one ends. They are named, so that no clock decides which is the newer.
    replaces: tuple[str, ...] = ()
    is_shared: bool = False  # it is in a store, and not only on this machine

    def sentence(self) -> str:
        scope = f" on {self.branch}" if self.branch else ""
        until = f"{self.until[:16].replace('T', ' ')} UTC"
        return f"Waived{scope} by {self.who} until {until}: {self.reason}"
