"""Deciding which weight gets which format, and why the others stay float."""

from .layers import Plan, layout_for, make_plan, warn_of_surprises

__all__ = ["Plan", "layout_for", "make_plan", "warn_of_surprises"]
