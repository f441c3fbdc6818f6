"""Annotated images, plots and HTML pages."""
