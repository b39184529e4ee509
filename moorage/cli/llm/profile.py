"""`moorage llm profile`."""


def profile() -> None:
    """Not built yet."""
    raise NotImplementedError
