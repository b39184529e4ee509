from tests.images.shelf import shelf

__all__ = ["shelf"]
