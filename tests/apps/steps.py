"""A consumer whose payloads say how to misbehave. Files in the working directory switch the faults off."""

import ctypes
import json
import os
import signal
import time
from pathlib import Path

import tailbox

consumer = tailbox.Consumer("steps", aggregates=["order"], **json.loads(os.environ.get("OPTIONS", "{}")))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def first_time(name):
    is_first = not Path(name).exists()
    Path(name).touch()
    return is_first


@consumer.on_reset
def reset(tx):
    tx.execute("TRUNCATE applied")


@consumer.on("Step")
def apply(event, tx):
    tx.insert("applied", aggregate=event.aggregate_id, n=event.payload["n"])
    if os.path.exists("outage"):
        raise ConnectionError("the provider is down")
    fault = event.payload.get("do")
    if fault is None or Path("fixed").exists():
        return
    match fault:
        case "fail":
            raise ValueError("boom")
        case "die":
            die()
        case "die_once" if first_time("died"):
            tx.execute("SELECT 1")
            die()
        case "die_after_commit":
            tx.on_commit(die)
        case "hang":
            time.sleep(3600)
        case "hang_in_c":
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2})
            ctypes.CDLL(None).pause()
        case "wait" if first_time("waiting"):
            tx.execute("SELECT 1")
            while not Path("go").exists():
                time.sleep(0.01)
            tx.execute("SELECT 1")
        case "count":
            tx.defer("UPDATE counters SET total = total + 1 WHERE id = %s", (event.payload["row"],))
