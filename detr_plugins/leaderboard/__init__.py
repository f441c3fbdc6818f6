"""Ranking models on one data set, under one protocol."""
