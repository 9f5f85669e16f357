import multiprocessing
import os
from collections import Counter

import pytest

from stoker._system.memory import release_free_heap

pytest.register_assert_rewrite("loader_kit")
pytest_plugins = ["loader_fixtures"]

# Every client that a test starts stays on loopback, and reports to nobody.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
)
if os.path.isdir("/sys/class/net/lo"):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# From Python 3.14 on, torch's own workers start by forkserver, and each would import torch again.
multiprocessing.set_forkserver_preload(["torch"])


@pytest.fixture(autouse=True)
def _lean_heap():
    """What earlier tests freed would absorb this one's leak, and slow its forks down."""
    release_free_heap()


# Each of these starts a cluster or a server of its own. A "nofork" worker is a new interpreter.
SLOW_FILES = ("test_ray_faults.py", "test_object_storage.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if "nofork" in item.name or item.path.name in SLOW_FILES:
            item.add_marker("slow")
        if item.get_closest_marker("many_cases"):
            # Along a diagonal, so that no value of a parameter with three is always left out.
            row, column = divmod(seen[item.function], 3)
            seen[item.function] += 1
            if column != row % 3:
                item.add_marker("slow")
