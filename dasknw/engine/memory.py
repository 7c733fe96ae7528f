"""How much memory this process has needed."""

import sys
from pathlib import Path


def peak_bytes() -> int:
    """Return the most resident memory that this process has held."""
    if sys.platform == "linux":  # where getrusage would count what the parent held
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
