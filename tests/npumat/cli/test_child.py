import os
import time

from npumat._cli import child


def chatter(value):
    print('{"value": "noise"}', flush=True)
    return value


def two_then(epilogue):
    yield from (1, 2)
    {"abort": os.abort, "hang": lambda: time.sleep(600), "raise": lambda: {}["x"]}[epilogue]()


def test_printing_does_not_disturb_the_answer():
    assert child.call(chatter, [1], timeout=60) == ([[1]], None, '{"value": "noise"}\n')


def test_answers_before_a_failure_are_kept():
    assert child.call(two_then, "abort", timeout=60)[:2] == ([1, 2], "crashed with SIGABRT")
    assert child.call(two_then, "raise", timeout=60)[:2] == ([1, 2], "raised KeyError: 'x'")
    assert child.call(two_then, "hang", timeout=0.5).failure == "gave no answer in 0.5 s"


def test_a_time_limit_may_be_infinite():
    assert child.call(two_then, "raise", timeout=float("inf")).values == [1, 2]
