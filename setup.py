"""Metadata is in setup.cfg. This only gets its data files into editable installs too."""

import setuptools


class Distribution(setuptools.Distribution):
    has_data = setuptools.Distribution.has_data_files  # the name that editable builds ask for


setuptools.setup(distclass=Distribution)
