"""Launches every kernel file at small ragged sizes and checks the results, for compute-sanitizer.

    python -m tests.tools.launch_every_kernel [WORD ...]

CuPy's pool is off and nothing is filled in advance, so that a tool sees each array and each
scratch as an allocation of its own, and knows which of its bytes were never written. Words keep
the calls whose label has all of them.
"""

import argparse
import sys

from cuflash._cuda.compile import load_all
from cuflash._cuda.device import UnavailableError, find_device, import_cupy
from tests.support.every_kernel import FILES, calls_for, plans


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="keep the calls whose label has all of these")
    words = parser.parse_args().words
    try:
        device = find_device()
    except UnavailableError as error:
        return str(error)
    chosen = {name: x for name, x in calls_for(device).items() if all(w in name for w in words)}
    planned = plans(chosen.values(), device)
    load_all([kernel for plan in planned for kernel in (*plan.kernels, *plan.spares)], 0)
    import_cupy().cuda.set_allocator(None)
    failed = 0
    for label, each in chosen.items():
        print(label, flush=True)
        try:
            each.on_gpu()
        except AssertionError as error:
            failed += 1
            print(f"  wrong: {error}", flush=True)
    files = {kernel.file for plan in planned for kernel in plan.kernels}
    print(f"{len(chosen)} calls, {failed} wrong, on {len(files)} of {len(FILES)} kernel files")
    return 1 if failed or not chosen else 0


if __name__ == "__main__":
    sys.exit(main())
