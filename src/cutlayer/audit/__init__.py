"""What a curious server could rebuild from what a client sends."""

from cutlayer.audit.auditing import Audit

__all__ = ["Audit"]
