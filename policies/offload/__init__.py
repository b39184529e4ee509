"""The decisions of an offloaded optimizer: which path takes a page, and who updates it."""
