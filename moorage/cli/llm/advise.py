"""`moorage llm advise`."""


def advise() -> None:
    """Not built yet."""
    raise NotImplementedError
