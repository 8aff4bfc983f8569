"""Waiting for other processes."""

import subprocess
import time


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return True
        time.sleep(0.1)
    return False
