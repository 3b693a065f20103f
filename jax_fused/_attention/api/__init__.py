"""The public attention functions. Each checks its arguments and states them as one problem."""
