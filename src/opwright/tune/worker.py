"""Calibrates a device for `backends/calibration.py`. It notes each path first, in case that ends it."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from opwright.backends import find_device
from opwright.errors import DeviceError
from opwright.system.limits import crash_quietly
from opwright.tune.calibrate import calibrate


def _main(name: str, off: str, file: str) -> None:
    message: dict[str, object] = {}

    def say(**news: object) -> None:
        message.update(news)
        Path(file).write_bytes(json.dumps(message).encode())

    crash_quietly()
    try:
        device = find_device(name)
        device.synchronize()  # which opens it. A card that is busy is not faulty.
        say(calibration=asdict(calibrate(device, json.loads(off), lambda path: say(trying=path))))
    except DeviceError as error:
        say(ending=str(error))
    except Exception as error:  # such as a lack of memory, which says nothing of the path that met it
        say(trying=None, ending=str(error) or type(error).__name__)


if __name__ == "__main__":
    _main(*sys.argv[1:])
