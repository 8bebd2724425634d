"""Prints what SkyPilot makes of each task file in the arguments. It runs in an environment that has only SkyPilot."""

import json
import sys
from pathlib import Path

refused = []


def refuse_the_network(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        refused.append(event)
        raise PermissionError("The validator must not use the network.")


def describe(path):
    import sky
    import yaml

    config = yaml.safe_load(Path(path).read_text())
    # What the user gives with --env and --secret.
    envs, secrets = ([(name, "given") for name in config[key] if not config[key][name]] for key in ("envs", "secrets"))
    try:
        task = sky.Task.from_yaml_config(config, envs, secrets)
        # These are the parts of `task.validate` that need no catalogue, which SkyPilot would download.
        task.validate_name()
        task.validate_run()
        task.expand_and_validate_workdir()
        task.expand_and_validate_file_mounts()
    except ValueError as error:
        return {"error": str(error)}
    [resources] = task.resources
    return {"cloud": str(resources.cloud), "spot": resources.use_spot, "ports": resources.ports}


if __name__ == "__main__":
    sys.addaudithook(refuse_the_network)
    described = [describe(path) for path in sys.argv[1:]]
    assert not refused, refused
    print(json.dumps(described))
