"""`tandem ui`: a page about one run folder, live or finished. It only reads."""

from tandem.ui.app import serve

__all__ = ["serve"]
