"""What a new process needs to run a script. It imports nothing that the script would notice."""

import os
import runpy
import sys


def run_in(folder, script):
    """Runs `script` as the main program, with its output in the files `stdout` and `stderr`."""
    os.chdir(folder)
    for name in ("stdout", "stderr"):
        with open(name, "w") as file:
            os.dup2(file.fileno(), getattr(sys, name).fileno())
    runpy.run_path(script, run_name="__main__")
