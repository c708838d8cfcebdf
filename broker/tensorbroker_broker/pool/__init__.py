"""The pool's decisions, which do no I/O: its workers, its clients, and who goes where."""
