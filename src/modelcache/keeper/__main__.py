"""The keeper's process. The command line has parsed its settings, and passes them in order."""

import os
import sys

from modelcache.errors import ModelcacheError
from modelcache.keeper.server import Keeper

mountpoint, run_dir, worker_uid, read_timeout, linger = sys.argv[1:]
try:
    Keeper(mountpoint, run_dir, int(worker_uid), float(read_timeout)).run(float(linger))
except (ModelcacheError, OSError) as error:
    print(f"modelcache: {error}", file=sys.stderr)
    sys.exit(1)
finally:
    sys.stderr.flush()
os._exit(0)
