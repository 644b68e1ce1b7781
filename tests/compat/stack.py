"""What is on the call stack."""

import inspect


def running_code():
    """The code of each function between the caller and the start of the program."""
    found, frame = set(), inspect.currentframe()
    while frame := frame.f_back:
        found.add(frame.f_code)
    return found
