"""The errors that Warploom raises on purpose. Each message is written to be shown as it is."""


class WarploomError(Exception):
    """Base of every error below."""


class InputError(WarploomError, ValueError):
    """An argument is outside the call's contract."""


class ContextLengthError(InputError):
    """A prompt does not fit the context."""


class CheckpointError(WarploomError, ValueError):
    """A model or tokenizer is missing, damaged, or uses a feature that Warploom lacks."""


class DeviceError(WarploomError, RuntimeError):
    """A device is absent or has too little memory."""


class BackendError(WarploomError, RuntimeError):
    """No allowed backend accepts a call."""


class RankError(WarploomError, RuntimeError):
    """One of the processes that share a model has failed, ended or stopped answering."""
