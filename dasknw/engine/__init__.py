"""Surveys the training rows, plans the work and runs it on an executor."""
