"""Numba's disk cache, such that no state of the disk keeps a kernel from running."""

import hashlib
import pickle
from typing import Any

from numba.core import caching, ccallback, serialize

from warploom.runtime.notices import report_no_cache


class _Checksummed(caching.CompileResultCacheImpl):
    """Damage inside the machine code would still unpickle, and then run."""
    def reduce(self, result: Any) -> tuple[bytes, bytes]:
        data = serialize.dumps(super().reduce(result))
        return data, hashlib.sha256(data).digest()

    def rebuild(self, context: Any, payload: tuple[bytes, bytes]) -> Any:
        data, checksum = payload
        is_whole = hashlib.sha256(data).digest() == checksum
        return super().rebuild(context, pickle.loads(data)) if is_whole else None


class _Cache(caching.FunctionCache):
    """For a function with one signature. A damaged file is a miss, and saving replaces it."""

    _impl_class = _Checksummed

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Unpickling damaged bytes raises errors of any type.
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            self.flush()  # Numba reads the index before it adds to it.
            super().save_overload(signature, result)
        except OSError:
            report_no_cache()


class CachedFunction(ccallback.CFunc):
    """What `numba.cfunc` makes, with the cache above."""
    def enable_caching(self) -> None:
        try:
            self._cache = _Cache(self.__wrapped__)
        except RuntimeError:  # Numba found no folder that it can write to.
            report_no_cache()
