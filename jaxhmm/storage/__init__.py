"""Models in files."""

from jaxhmm.storage.archive import load, load_metadata, save

__all__ = ["load", "load_metadata", "save"]
