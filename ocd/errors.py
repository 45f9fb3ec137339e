"""The exception for errors that the user can fix."""


class UserError(Exception):
    """Names a cause and its remedy. The command line prints it without a traceback."""


class UnreadableFileError(UserError):
    """One image or video cannot be decoded. A command may continue with its other inputs."""


def summarize_error(error: BaseException) -> str:
    """Returns the first line of `error`, truncated: XLA and TensorStore errors are very long."""
    return (str(error).strip() or repr(error)).splitlines()[0][:200]
