"""Exceptions that the command line shows without a traceback."""


class InputError(ValueError):
    """An invalid setting, file or argument. The message names the cause."""


class WeightsUnavailableError(InputError):
    """A backbone's pretrained weights could not be downloaded."""


def get_first_line(error: BaseException) -> str:
    """Return the first line of a library's error, for inclusion in another message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
