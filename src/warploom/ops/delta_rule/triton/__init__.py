"""The delta rule's portable kernels."""
