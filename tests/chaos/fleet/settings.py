"""The fleet of a run. Its times are short, and no check depends on work fitting within them."""

import json
import sys
from pathlib import Path

# A container vanishes when its runner exits. A VM exists until it is stopped, which kills it.
MAXIMUM = {"container": 8, "vm": 7}
WARM = 1
WORKSPACES = ("acme", "globex", "capped")
CAP = 2

RESERVATION_TTL = 3
BOOT_TIMEOUT = 10
COMMAND_TIMEOUT = 3
LEASE_TTL = 3600  # so that a job which only its lease's expiry would bring back is stuck
PATIENCE = 150


def provisioner_file(folder, url, socket):
    call = [sys.executable, "-IS", str(Path(__file__).with_name("call.py")), str(socket)]
    text = f"""
        url = "{url}"
        name = "fleet"
        state_dir = "{folder}"
        reservation_ttl = {RESERVATION_TTL}
        [provider]
        kind = "command"
        start = {json.dumps([*call, "start", "{name}", "{template}", "{runner}"])}
        list = {json.dumps([*call, "list"])}
        stop = {json.dumps([*call, "stop", "{name}"])}
        interval = 0.5
        list_delay = 2
        stop_grace = 3
        timeout = {COMMAND_TIMEOUT}
    """
    for template, maximum in MAXIMUM.items():
        text += f"""
            [templates.{template}]
            labels = ["linux", "{template}"]
            runner = ["tests.chaos.fleet.tasks:co"]
            maximum = {maximum}
            warm = {WARM}
            idle_timeout = 5
            boot_timeout = {BOOT_TIMEOUT}
        """
    (path := folder / "fleet.toml").write_text(text)
    return path
