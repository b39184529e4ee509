"""What is said about turns on an offload path, as packets.

The queue is kept by the node daemon, on offload.sock, or else by one of a user's own processes. As
in job.py, every earlier version is served, and no message names a user.
"""

from typing import Annotated

import msgspec

from moorage.policies.offload.turns import QUANTUM_S, Said, Told
from moorage.protocol.job import Refused, Seconds

VERSION = 1

SOCKET_NAME = "offload.sock"
# Set inside an image, which has no moorage.toml.
RUN_DIR_VARIABLE = "MOORAGE_RUN_DIR"


class Hello(msgspec.Struct, tag="hello", frozen=True):
    """Answered by Welcome or Refused. Without a device, the connection then ends."""

    version: int
    # The st_dev of a file on the path. It is only a name: nobody looks it up.
    device: Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)] | None = None


class Welcome(msgspec.Struct, tag="welcome", frozen=True):
    version: int
    # If not, nothing more is said, and the connection ends when the site's mode changes.
    gives_turns: bool = False
    quantum_s: Seconds = QUANTUM_S
    # The site's, with `%n` expanded and `%u` not.
    paths: tuple[str, ...] = ()


class Say(msgspec.Struct, tag="say", frozen=True):
    word: Said


class Tell(msgspec.Struct, tag="tell", frozen=True):
    word: Told


FROM_JOB: msgspec.json.Decoder[Hello | Say] = msgspec.json.Decoder(Hello | Say)
TO_JOB: msgspec.json.Decoder[Welcome | Refused | Tell] = msgspec.json.Decoder(
    Welcome | Refused | Tell
)
