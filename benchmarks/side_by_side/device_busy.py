"""For how long a GPU runs kernels, seen from outside of the processes that launch them.

NVML gives the share of its last period, of 1/6 to 1 second, in which any kernel ran. Busy time is the integral of
that share, from when it reads 0 before the work until it does after. It counts all processes, and says nothing of how
many SMs a kernel uses. It is good to about one period.
"""

import contextlib
import ctypes
import threading
import time

import numpy as np
import torch

_INTERVAL, _SETTLING = 0.01, 2.5  # Seconds.


def nvml_utilization():
    """A function that gives the current GPU's share. Raises OSError if there is none."""
    library, handle, percents = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), (ctypes.c_uint * 2)()

    def call(name, *args):
        if status := getattr(library, name)(*args):
            raise OSError(f"{name} gave the status {status}")

    def read():
        call("nvmlDeviceGetUtilizationRates", handle, percents)
        return percents[0] / 100

    call("nvmlInit_v2")
    uuid = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
    call("nvmlDeviceGetHandleByUUID", f"GPU-{uuid}".encode(), ctypes.byref(handle))
    read()
    return read


@contextlib.contextmanager
def measuring(device):
    """Gives a dict, which has the figures afterwards. It stays empty on the CPU, and where NVML does not tell."""
    found, read = {}, None
    try:
        read = nvml_utilization() if device == "cuda" else None
    except OSError as error:
        print(f"The device's busy time is left out: {error}", flush=True)
    if read is None:
        yield found
        return
    samples, is_over = [], threading.Event()

    def sample():
        while not is_over.wait(_INTERVAL):
            samples.append((time.perf_counter(), read()))

    was_idle = _settles(read)
    (sampler := threading.Thread(target=sample)).start()
    try:
        yield found
        is_idle = _settles(read)
    finally:
        is_over.set()
        sampler.join()
    times, shares = np.reshape(samples, (-1, 2)).T
    found |= {"busy seconds": np.trapezoid(shares, times), "idle before and after": was_idle and is_idle}


def _settles(read):
    deadline = time.monotonic() + _SETTLING
    while (is_busy := read() > 0) and time.monotonic() < deadline:
        time.sleep(_INTERVAL)
    return not is_busy
