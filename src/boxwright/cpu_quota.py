"""The CPU quota of a Linux container (`docker run --cpus`, a Kubernetes CPU limit), from cgroup v1 or v2."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


@cache
def read_cpu_quota(membership_path: Path = CGROUP_MEMBERSHIP_PATH, root: Path = CGROUP_ROOT) -> float | None:
    """Return the smallest quota, in CPUs, of this process's cgroup and its ancestors, or None if there is none."""
    quotas = []
    for directory, filenames in _list_cpu_cgroups(membership_path, root):
        try:
            fields = " ".join((directory / filename).read_text() for filename in filenames).split()
            quota_microseconds, period_microseconds = map(int, fields)
        except OSError, ValueError:  # The cgroup is not visible here, or its quota is "max".
            continue
        if quota_microseconds > 0:  # cgroup v1 uses -1 for no limit.
            quotas.append(quota_microseconds / period_microseconds)
    return min(quotas, default=None)


def _list_cpu_cgroups(membership_path: Path, root: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Yield each cgroup directory that can limit this process, with the files that hold its quota and period."""
    try:
        memberships = membership_path.read_text().splitlines()
    except OSError:  # not Linux
        return
    for membership in memberships:
        _, controllers, cgroup = membership.split(":", 2)
        filenames: tuple[str, ...]
        if not controllers:
            mount_point = root
            filenames = ("cpu.max",)
        elif "cpu" in controllers.split(","):
            mount_point = root / "cpu"
            filenames = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        else:
            continue
        # A container may list the host's path but mount its own cgroup at the root, which is the last ancestor.
        relative_path = PurePosixPath(cgroup.lstrip("/"))
        for ancestor in (relative_path, *relative_path.parents):
            yield mount_point / ancestor, filenames
