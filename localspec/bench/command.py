"""How a benchmark starts localspec."""

import sys

PYTHON = (sys.executable, "-P")  # else a script in the working folder could shadow a module
COMMAND = (*PYTHON, "-m", "localspec")
