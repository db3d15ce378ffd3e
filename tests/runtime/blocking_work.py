"""Functions that other processes import by name."""

import os
import signal
import sys
import threading
import time
from pathlib import Path


class TwoPartError(Exception):
    def __init__(self, one, other):
        super().__init__(f"{one} {other}")


class StatusError(ConnectionError):
    """As HTTP clients raise: pickle calls it with its message, which it takes for the status."""

    def __init__(self, status, response=None):
        super().__init__(f"status {status}")
        self.status = status
        if response:
            self.response = response


def raise_a_status(with_response=False):
    raise StatusError(503, threading.Lock() if with_response else None)


def raise_a_local():
    class Local(KeyError):
        pass

    raise Local("gone")


def raise_a_group():
    raise ExceptionGroup("both", [TwoPartError(1, 2), KeyError("k")])


def describe(value, *, key=None):
    return os.getpid(), value, key


def divide(by):
    return 1 / by


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def leave():
    sys.exit(3)


def vanish():
    os._exit(3)


def return_a_lock():
    return threading.Lock()


def raise_a_lock():
    raise ValueError(threading.Lock())


def raise_two_parts():
    raise TwoPartError(1, 2)


def wait_for_file(path):
    """Leave a sign of having begun, and block until the file is there."""
    Path(f"{path}.began").touch()
    while not Path(path).exists():
        time.sleep(0.005)
    return "ended"


def tally(path):
    with open(path, "a") as file:
        file.write("x")
