"""A follower that, like the tests' own process, compiles only the GPU kernels that it runs."""

from warploom.engine.parallel import follower
from warploom.runtime import gpu_kernel

if __name__ == "__main__":
    gpu_kernel.precompiles = False
    follower.main()
