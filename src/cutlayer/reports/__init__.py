"""Draws what run folders hold."""

from cutlayer.reports.page import write_report
from cutlayer.reports.records import Record, read_records, read_sweep

__all__ = ["Record", "read_records", "read_sweep", "write_report"]
