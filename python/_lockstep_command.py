"""The installed `lockstep` command. It stands outside the package, whose import takes as long as PyTorch's."""

import os
import signal
import sys


def main() -> None:
    # Python ignores these two, and the program would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    program = os.path.join(os.path.dirname(__file__), "lockstep", "_bundle", "bin", "lockstep")
    os.execv(program, ["lockstep", *sys.argv[1:]])
