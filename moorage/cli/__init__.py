"""The `moorage` command: one module a subcommand."""

import signal
import sys

# A reload may come while a daemon is still importing. It has yet to read its file, and listens for
# the signal before it does.
if sys.argv[1:2] == ["daemon"]:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
