"""Run a Python command line on the mock GPU: python -m tests.mock_gpu SCRIPT [ARGUMENT...]."""

import os
import sys

from .build import get_environment

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | get_environment())
