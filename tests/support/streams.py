"""Work that is still outstanding on a stream when a test looks."""

SPIN = """extern "C" __global__ void spin() {
  for (long long start = clock64(); clock64() - start < 400000000;) {}
}"""


def capture(cupy, function, mode=None):
    stream = cupy.cuda.get_current_stream()
    stream.begin_capture(mode)
    try:
        results = function()
    finally:
        graph = stream.end_capture()
    return graph, results


def stall(cupy):
    cupy.RawKernel(SPIN, "spin")((1,), (1,), ())


class Foreign:
    """Another library's array, which gives its memory away as soon as the consumer lets go."""

    def __init__(self, array):
        self._array = array

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)
