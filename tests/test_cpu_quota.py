import pytest

from boxwright.cpu_quota import read_cpu_quota

V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        pytest.param("0::/", {"cpu.max": "150000 100000\n"}, 1.5, id="v2"),
        pytest.param("0::/", {"cpu.max": "max 100000\n"}, None, id="v2-unlimited"),
        pytest.param("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2, id="v2-parent"),
        pytest.param("4:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "300000\n", **V1_PERIOD}, 3, id="v1"),
        pytest.param("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1\n", **V1_PERIOD}, None, id="v1-unlimited"),
        pytest.param("3:cpuset:/\n0::/", {}, None, id="no-controller"),
    ],
)
def test_read_cpu_quota_parses_cgroup_files(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_cpu_quota(tmp_path / "membership", tmp_path) == expected


def test_read_cpu_quota_is_none_without_cgroups(tmp_path):
    assert read_cpu_quota(tmp_path / "missing", tmp_path) is None
