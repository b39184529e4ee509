"""The exceptions that carry a message for a person; the command line prints them bare."""


class MoorageError(Exception):
    """Something could not be done. Exit status 1."""


class BadInputError(MoorageError, ValueError):
    """A flag, argument or file is wrong. Exit status 2."""


class CheckpointError(MoorageError):
    """A checkpoint could not be written, or none that is whole could be read."""


class LeaseError(MoorageError):
    """A step needs more GPU memory than it can ever be lent."""


class OffloadError(MoorageError):
    """An optimizer's state could not be put on its paths, or could not be read back."""


class MissingSnapshotError(CheckpointError, KeyError):
    """A history has no snapshot of that index."""

    # KeyError's would put the message in quotes.
    __str__ = Exception.__str__
