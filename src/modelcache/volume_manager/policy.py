"""What the operator lets a stranger's job do."""

from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network

from modelcache.errors import Invalid
from modelcache.settings import format_size


class TooLarge(Invalid):
    """A job is past one of the limits."""


class Forbidden(Invalid):
    """A job asked for something that it may not have."""


@dataclass(frozen=True)
class Policy:
    max_body_size: int
    max_unpacked_size: int
    max_files: int
    keep_size: int | None
    """Bound on the content that no job uses. None is a tenth of the disk."""
    job_expiry: float
    allowed_networks: tuple[IPv4Network | IPv6Network, ...]


class Allowance:
    """What one job has left. Reused content counts too, so a job's fate never depends on luck."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._bytes = 0
        self._files = 0

    @property
    def files_left(self) -> int:
        return self._policy.max_files - self._files

    def check(self, size: int = 0, files: int = 0) -> None:
        if self._bytes + size > self._policy.max_unpacked_size:
            limit = format_size(self._policy.max_unpacked_size)
            raise TooLarge(f"the job's zips and URLs come to over {limit} (--max-unpacked-size)")
        if files > self.files_left:
            raise TooLarge(f"the job has over {self._policy.max_files} files (--max-files)")

    def spend(self, size: int = 0, files: int = 0) -> None:
        self.check(size, files)
        self._bytes += size
        self._files += files
