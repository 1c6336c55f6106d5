import time


def wait_until(condition, describe=lambda: "", seconds=600):
    """Poll until `condition()` holds. The time limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting\n{describe()}"
        time.sleep(0.05)
