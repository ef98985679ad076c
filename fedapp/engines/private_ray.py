"""Starting Ray so that it contacts nobody and listens on this machine only."""

import os
import site
from pathlib import Path

import platformdirs

from fedapp.tables.datasets import data_folder


def private_environment() -> dict[str, str]:
    """Variables for the process that starts Ray, set before Ray is imported.

    Even with statistics off, Ray asks the cloud metadata address which cloud it is on, unless the
    home folder has a cluster file. So Ray gets a home of its own that has one.
    """
    home = Path(
        os.environ.get("FEDAPP_RAY_HOME") or platformdirs.user_cache_path("fedapp") / "ray-home"
    )
    home.mkdir(parents=True, exist_ok=True)
    if not (cluster_file := home / "ray_bootstrap_config.yaml").exists():
        cluster_file.write_text("{}\n")
    return {
        "HOME": str(home),
        "USERPROFILE": str(home),
        "FEDAPP_RAY_HOME": str(home),
        "FEDAPP_DATA": str(data_folder()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ADDRESS": "local",  # or Ray joins, or waits for, any cluster once started here
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    }
