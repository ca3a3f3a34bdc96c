"""`train` without an algorithm: a few candidates that suit the log, of which the select split keeps one."""
