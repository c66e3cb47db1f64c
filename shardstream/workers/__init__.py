"""Running code in other processes and on other machines: starting them, their messages, and shipping user code."""
