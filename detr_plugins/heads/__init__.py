"""Heads, which predict classes, boxes and masks from queries."""
