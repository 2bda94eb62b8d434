"""The process in which answers are compared by algebra. It reads a JSON line of pairs, and prints a line for each."""

import json
import logging
import signal
import sys

from rlhf.rewards.math_verifier.equivalence import equivalent

_LONGEST_TIMER_SECONDS = 1e8


def serve(timeout_seconds: float) -> None:
    logging.disable()
    equivalent(r"\frac{x}{2}", "x/2")  # the first call builds the parser, which isn't any answer's fault
    print("ready", flush=True)
    # With no handler the alarm ends the process, even within a huge power that holds the GIL.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    for line in sys.stdin:
        for answer, label in json.loads(line):
            signal.setitimer(signal.ITIMER_REAL, min(timeout_seconds, _LONGEST_TIMER_SECONDS))
            verdict = equivalent(answer, label)
            signal.setitimer(signal.ITIMER_REAL, 0)
            print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    serve(float(sys.argv[1]))
