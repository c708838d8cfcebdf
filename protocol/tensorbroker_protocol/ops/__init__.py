"""The op set: dtypes, each op's rule for shapes, and graphs of ops."""
