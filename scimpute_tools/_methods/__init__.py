"""What value goes into a zero: one method a file or folder, on arrays only."""
