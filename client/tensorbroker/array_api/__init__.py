"""The array functions, one module for each chapter of the Python Array API standard."""
