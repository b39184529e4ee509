"""Runs in the guest, and calls the functions of `inside` for the host: a line of JSON each way."""

import json
import os
import time
import traceback
from pathlib import Path

from tests.guest import inside


def _port():
    while True:
        for name in Path("/sys/class/virtio-ports").glob("*/name"):
            if name.read_text().strip() == "agent":
                return f"/dev/{name.parent.name}"
        time.sleep(0.05)


def _serve():
    fd = os.open(_port(), os.O_RDWR)
    with open(fd, "rb") as requests, open(fd, "wb", closefd=False) as replies:
        for line in requests:
            name, arguments, options = json.loads(line)
            try:
                reply = {"value": getattr(inside, name)(*arguments, **options)}
            except Exception:
                reply = {"error": traceback.format_exc()}
            replies.write(json.dumps(reply).encode() + b"\n")
            replies.flush()


if __name__ == "__main__":
    if agent := os.fork():
        # The first process reaps orphans, and its end stops the guest.
        while os.wait()[0] != agent:
            pass
    else:
        _serve()
