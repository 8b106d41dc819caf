"""Tells whoever listens that a kernel is being compiled, which explains a pause."""

import logging

compile_log = logging.getLogger("warploom.compile")


def report_compiling(kernel: str) -> None:
    compile_log.info("compiling %s", kernel)
