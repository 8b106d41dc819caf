"""The device's time for a step: the union of the intervals in which its kernels and copies ran, by CUPTI."""

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


class StepTrace:
    """Lives in the process that launches the steps. The device is idle at both ends, so it holds just `steps` steps."""
    def __init__(self, steps):
        self.seconds, self.sizes = None, []
        self._steps, self._profile = steps, profile(activities=[ProfilerActivity.CUDA])

    def before_step(self, tokens):
        if self.seconds is not None:
            return
        if not self.sizes:
            torch.cuda.synchronize()
            self._profile.start()
        if len(self.sizes) < self._steps:
            self.sizes.append(tokens)
            return
        torch.cuda.synchronize()
        self._profile.stop()
        events = self._profile.profiler.kineto_results.events()
        on_device = (each for each in events if each.device_type() == DeviceType.CUDA and not each.is_user_annotation())
        self.seconds = covered((each.start_ns(), each.end_ns()) for each in on_device) / 1e9 / self._steps

    def result(self):
        """Seconds a step, or None until the trace has ended; and each step's tokens."""
        return self.seconds, self.sizes


def covered(intervals):
    total = reached = 0
    for start, end in sorted(intervals):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
