"""The benchmark's jobs for the Python package. It prints the milliseconds that one took."""

import statistics
import sys
import time
from collections.abc import Callable

import eip

# It ends the program that carries the stream, while its own call is under way.
CUT = "kill -9 $(ps | awk '/[a]ttach --dir/ {print $1}')"


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1e3


def command(box: eip.Box) -> float:
    return statistics.median(timed(lambda: box.run(["true"]).check()) for _ in range(1000))


def cuts(box: eip.Box) -> float:
    scripts = [f"echo {n} >> ran; {CUT if n % 20 == 0 else ''}" for n in range(1000)]
    took = timed(lambda: [box.run(script).check() for script in scripts])
    assert box.read("ran").split() == [b"%d" % n for n in range(1000)]
    return took


with eip.enter(f"docker:{sys.argv[2]}") as entered:
    print({"command": command, "cuts": cuts}[sys.argv[1]](entered))
