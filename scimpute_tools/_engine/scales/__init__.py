"""What the numbers in a matrix are: counts, normalised values or logarithms, of molecules or of reads."""
