"""Errors that the user can correct. Each message names the parameter, its value and the remedy."""


class SimrefError(Exception):
    """The base class. Raised directly for invalid usage or configuration."""


class FrameError(SimrefError):
    """One frame is malformed, or incompatible with the recipe. Other frames are unaffected."""


class RecipeError(SimrefError):
    """A recipe is missing, corrupt or of an unknown format."""


class BackendError(SimrefError):
    """A back end is unavailable, or its outputs differ from the recipe's probes."""


class DeviceError(BackendError):
    """The GPU failed at run time. All later results that this process computes on it are unreliable."""
