"""`python killed.py N ARGUMENTS`: modelcache, killed just before its Nth rename or delete."""

import itertools
import os
import signal
import sys

from modelcache.cli import main

if __name__ == "__main__":
    fatal, steps = int(sys.argv.pop(1)), itertools.count()

    def on_event(event, arguments):
        changes_store = event == "os.rename" or (
            event == "os.remove" and os.path.exists(arguments[0])
        )
        if changes_store and next(steps) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(on_event)
    main()
