"""Importing this readies a process to be a local cluster's worker, or to fork such workers."""

import atexit
import gc
import signal
from importlib import import_module

signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the client, which closes the cluster
# Collecting garbage among freshly imported modules, and again at exit, takes half a second.
gc.disable()
for name in ("distributed", "dasknw.engine.scoring", "dasknw.batch.parts", "pyarrow.compute"):
    import_module(name)
gc.freeze()
gc.enable()
atexit.register(gc.freeze)
