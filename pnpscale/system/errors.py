"""The one exception that commands show without a traceback."""


class UserError(Exception):
    """Something the user can put right. The message names the cause and the fix."""


class Damaged(UserError):
    """Something stored is not as it was written."""


class Diverged(UserError):
    """Training reached a loss that is not finite, on all ranks at once."""


class NotConnected(UserError):
    """The workers could not form their process group."""


class Unreachable(UserError):
    """A store did not answer, which may pass."""
