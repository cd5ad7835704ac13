"""A saved model, and the commands that take one."""
