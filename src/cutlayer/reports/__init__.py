"""Draws what run folders hold."""

from cutlayer.reports.page import write_report
from cutlayer.reports.records import Record, read_records

__all__ = ["Record", "read_records", "write_report"]
