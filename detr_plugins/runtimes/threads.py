"""The number of CPU threads that runs an exported file."""

import os

from ..validation import check_count

RUNTIME_DEFAULT = 0  # Both runtimes then start one thread for each physical core.


def resolve_thread_count(threads: int | None) -> int:
    """Return `threads`, or else the lower of OMP_NUM_THREADS and the size of the CPU affinity mask.

    Neither runtime reads OMP_NUM_THREADS, and ONNX Runtime also ignores the affinity mask.
    """
    if threads is not None:
        check_count("threads", threads)
        return int(threads)
    cpu_count = os.cpu_count() or 1
    usable_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cpu_count
    # OpenMP takes one count for each level of nesting, and ignores an invalid value.
    omp_value = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if omp_value.isdecimal() and int(omp_value) > 0:
        return min(int(omp_value), usable_count)
    return usable_count if usable_count < cpu_count else RUNTIME_DEFAULT
