"""Testing methods on values that they never saw. It is handed the methods as functions."""
