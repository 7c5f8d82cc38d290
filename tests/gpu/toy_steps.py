"""Steps for `test_workers.py`, in a module that a worker process can import."""

import os


def plain(machine, log, word="plain"):
    with log.open("a") as file:
        print(word, file=file)
    return {}


def timed(machine, log):
    machine.wait_for_turn()
    return plain(machine, log, "timed")


def raises(machine):
    raise AssertionError("a wrong result")


def dies(machine):
    os._exit(1)
