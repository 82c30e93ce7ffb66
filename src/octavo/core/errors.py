"""Exceptions, by who is at fault. Every message says what happened and what to do."""


class OctavoError(Exception):
    """Base of the errors that are shown to users without a traceback."""


class StartupError(OctavoError, ValueError):
    """The settings or the checkpoint cannot be served."""


class DrafterMismatchError(StartupError):
    """The drafter in --speculative-config may suit another model, but not this one."""


class UnsupportedArchitectureError(StartupError):
    """The model is of a family that cannot be served with any settings."""


class InvalidRequestError(OctavoError, ValueError):
    """The request is invalid. `param` names the field."""

    code: str | None = None  # the API's error code, for errors that clients handle specially

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(InvalidRequestError):
    """The prompt has at least `length` tokens, and the limit is `most`."""

    code = "context_length_exceeded"

    def __init__(self, message: str, param: str | None = None, length: int = 0, most: int = 0) -> None:
        super().__init__(message, param)
        self.length, self.most = length, most


class UnsuitableModelError(InvalidRequestError):
    """The model cannot do what is asked, though another could."""

    code = "unsuitable_model"


class EngineError(OctavoError, RuntimeError):
    """The engine failed, or has stopped. The request was not at fault."""


class DeviceMemoryError(EngineError):
    """One step ran out of device memory. Only its requests fail; the executor stays usable."""


def install_hint(name: str) -> str:
    """The message that tells users how to install an optional extra."""
    return f'install octavo again with [{name}] after its folder, wheel or name, as in `pip install ".[{name}]"`'


def raise_startup_errors(problems: list[str]) -> None:
    """Raise one `StartupError` that lists all the problems, if any, so that they can be fixed together."""
    if len(problems) > 1:
        raise StartupError("\n  - ".join([f"{len(problems)} problems:", *problems]))
    if problems:
        raise StartupError(problems[0])
