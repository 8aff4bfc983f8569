import signal
import threading
import time

import pytest

from memplan.child.threads import run_all


def fail():
    raise LookupError


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.mark.parametrize(("stop", "error"), [(fail, LookupError), (press_ctrl_c, KeyboardInterrupt)])
def test_an_error_or_ctrl_c_ends_the_wait_while_other_tasks_run(stop, error):
    released, started = threading.Event(), time.monotonic()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(error):
            run_all([lambda: released.wait(30), lambda: (time.sleep(0.1), stop())], threads=2)
    finally:
        released.set()
        signal.signal(signal.SIGINT, before)
    assert time.monotonic() - started < 10
