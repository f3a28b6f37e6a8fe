"""Times the commands that a new user tries first, as whole processes."""

import statistics
import sys

from harness import measure, scratch

COMMANDS = ("--help", "run --help", "init {round}", "doctor", "doctor quickstart")
ROUNDS = 5


def main() -> None:
    with scratch() as folder:
        for words in COMMANDS:
            commands = ([sys.executable, "-m", "tokenloom", *words.format(round=n).split()] for n in range(ROUNDS))
            seconds = statistics.median(measure(command, folder).seconds for command in commands)
            print(f"tokenloom {words.format(round='NAME')}: {seconds:.2f} s (median of {ROUNDS})")


if __name__ == "__main__":
    main()
