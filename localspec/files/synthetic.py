"""python -m localspec.files.synthetic KIND OUTPUT [--random]"""

import argparse
import signal
import sys
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.gguf.synthetic.kinds import KINDS
from localspec.gguf.synthetic.writer import write_synthetic_model


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m localspec.files.synthetic", description="Write a GGUF with a published model's shapes and types."
    )
    parser.add_argument("kind", metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("output", metavar="OUTPUT", type=Path, help="the file to write")
    parser.add_argument("--random", action="store_true", help="random weights, in place of a sparse file of zeros")
    arguments = parser.parse_args()
    for number in (signal.SIGINT, signal.SIGTERM):  # unwinding removes the half-written file
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        write_synthetic_model(arguments.output, arguments.kind, random=arguments.random)
    except LocalspecError as error:
        sys.exit(f"localspec: {error}")


if __name__ == "__main__":
    main()
