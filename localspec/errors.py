"""Errors that a user can act on."""


class LocalspecError(Exception):
    """One or two lines that name the cause and the cure. Front ends show them without a traceback."""


class DeviceLostError(LocalspecError):
    """A kernel has faulted. The runtime refuses all later work, so only another process can use the card."""


class ContextOverflowError(LocalspecError):
    """The prompt leaves no room in the context for a reply."""


# What is shown without a traceback.
USER_ERRORS = (LocalspecError, OSError, MemoryError)
