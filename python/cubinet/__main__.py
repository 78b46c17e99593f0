"""The cubinet command, which the wheel holds as a program."""

import os
import sys

from cubinet.table import PROGRAM_PATH


def main() -> None:
    os.execv(PROGRAM_PATH, ["cubinet", *sys.argv[1:]])


if __name__ == "__main__":
    main()
