"""The one exception that the command line reports without a traceback."""


class InputError(Exception):
    """A file or an option that cannot be used. The message names it and the cause."""
