"""The program of a worker process. It answers once when it is ready, once for a batch, and once for each trial."""

import gc
import os
import signal
import threading

from opwright.system.children import Connection, connection_to_parent
from opwright.system.console import take_stdin
from opwright.system.limits import crash_quietly


def _end_with_parent(stdin: int) -> None:
    os.read(stdin, 1)
    os._exit(1)


def serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    crash_quietly()
    threading.Thread(target=_end_with_parent, args=(take_stdin(),), daemon=True).start()
    examiner = connection.recv().examiner()
    gc.freeze()  # building kernels makes many objects, and would have the collector search the old ones again and again
    gc.set_threshold(20_000)
    connection.send(None)
    while True:
        task = connection.recv()
        if isinstance(task, frozenset):
            connection.send(examiner.survey(task, connection.send))
            continue
        batch, together = task
        examiner.prepare(batch if together else ())
        connection.send(None)
        for trial in batch:
            connection.send(examiner.examine(trial))


if __name__ == "__main__":
    serve(connection_to_parent())
